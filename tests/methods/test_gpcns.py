import logging

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hf_nullspace import UsageError
from hf_nullspace.methods import create_method


def after(gradients, **settings):
    """The method after tasks with these raw final gradients, on one layer."""
    gradients = [torch.as_tensor(G, dtype=torch.float64) for G in gradients]
    method = create_method("gpcns", settings)
    method.before_task(nn.Sequential(nn.Linear(*gradients[0].shape[::-1])))
    for G in gradients:
        method.memory = method.remember({"0": G})
        method.num_tasks += 1
    return method


def dense(method):
    operator = method.operators()["0"]
    return operator(torch.eye(len(operator.basis_IK)).double())


def gram(method, kind):
    basis, sigma = method.memory[f"0/{kind}/basis"], method.memory[f"0/{kind}/sigma"]
    return basis * sigma**2 @ basis.T


def diagonal(*values):
    return torch.diag(torch.tensor(values, dtype=torch.float64))


def test_worked_numbers():
    method = after([[[2, 0, 0]], [[1, 1, 0]]], epsilon=0.99, alpha=5)
    assert_close(gram(method, "gradients"), diagonal(4, 1, 0))
    assert_close(gram(method, "bases"), diagonal(2, 1, 0))
    assert method.operators()["0"].strength_K.tolist() == pytest.approx([1, 0.935423], abs=1e-6)
    assert (torch.ones(3).double() @ dense(method)).tolist() == pytest.approx([0, 0.064577, 1], abs=1e-6)


def as_in_the_paper(gradients, epsilon, step, alpha):
    """Stacks and SVDs, with no Gram matrix."""

    def cut(vectors, sigma, threshold):
        count = next(k for k in range(1, len(sigma) + 1) if sigma[:k].sum() >= threshold * sigma.sum())
        return vectors[:, :count], sigma[:count]

    P, stack, H = torch.eye(gradients[0].shape[1]).double(), [], []
    for t, G in enumerate(gradients):
        stack.append(G @ P)
        _, sigma, Vt = torch.linalg.svd(torch.cat(stack), full_matrices=False)
        H.append(cut(Vt.T, sigma, epsilon + t * step)[0])
        U, sigma, _ = torch.linalg.svd(torch.cat(H, 1), full_matrices=False)
        S, sigma = (H[0], torch.ones(H[0].shape[1]).double()) if t == 0 else cut(U, sigma, epsilon + t * step)
        P = torch.eye(len(P)) - S @ torch.diag((alpha + 1) * sigma / (alpha * sigma + sigma.max())) @ S.T
    return P, sum(V.shape[1] for V in H)


@pytest.mark.parametrize("seed", range(6))
def test_matches_the_papers_stacked_form(seed):
    torch.manual_seed(seed)
    gradients = [torch.randn(5, 40).double() * torch.logspace(0, -1.5, 5)[:, None] for _ in range(4)]
    method = after(gradients, epsilon=0.95, epsilon_step=0.01, alpha=3)
    expected, columns = as_in_the_paper(gradients, 0.95, 0.01, 3)

    assert_close(dense(method), expected, atol=1e-7, rtol=0)
    assert gram(method, "bases").trace() == pytest.approx(columns)
    assert method.operators()["0"].strength_K.max() == 1
    rescaled = after([1e-4 * G for G in gradients], epsilon=0.95, epsilon_step=0.01, alpha=3)
    assert_close(dense(rescaled), expected, atol=1e-7, rtol=0)


def test_a_zero_gradient_protects_nothing():
    method = after([torch.zeros(2, 3)])
    assert method.projectors(None) == []
    assert method.held_parameters() == []


def test_a_full_basis_freezes_the_layer_and_says_so(caplog):
    with caplog.at_level(logging.WARNING):
        (projector,) = after([torch.eye(3)], epsilon=1).projectors(None)
    assert not projector.operator(torch.ones(1, 3).double()).any()
    assert caplog.text.count("Every direction of 0") == 1


def test_a_percentage_is_refused():
    with pytest.raises(UsageError, match=r"for 97% write 0\.97"):
        create_method("gpcns", {"epsilon": 97})
