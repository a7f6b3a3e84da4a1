import logging

import pytest
import torch
from torch.testing import assert_close

from hf_nullspace import UsageError
from hf_nullspace.rules import create_rule
from tests.rules.support import dense, diagonal, features, one_layer


def after(gradients, **settings):
    """The method after tasks with these raw final gradients."""
    gradients = [torch.as_tensor(G, dtype=torch.float64) for G in gradients]
    return one_layer("gpcns", gradients[0].shape[1], gradients, **settings)


def gram(method, kind):
    basis, sigma = method.memory[f"0/{kind}/basis"], method.memory[f"0/{kind}/sigma"]
    return basis * sigma**2 @ basis.T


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
        create_rule("gpcns", {"epsilon": 97})


def test_a_gradient_along_blocked_directions_adds_nothing_new():
    method = after([[[2, 0, 0]], [[5, 0, 0]]], epsilon=0.99)
    assert_close(gram(method, "gradients"), diagonal(4, 0, 0))


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, [0, 1 - 0.935423, 1]),
        ({"scaling": False}, [0, 0, 1]),
        ({"history": False}, [0, 1 / 7, 1]),  # σ = (2, 1)
        ({"epsilon": 0.75}, [0, 1 - 0.935423, 1]),  # 2 of 3 in the nuclear norm is too little
        ({"epsilon": 0.75, "norm": "frobenius"}, [0, 1, 1]),  # 4 of 5 is enough
        ({"epsilon": 0.5}, [0, 1, 1]),
        ({"epsilon": 0.5, "cut": False}, [0, 1 - 0.935423, 1]),
    ],
)
def test_the_ablations(settings, kept):
    method = after([[[2, 0, 0]], [[1, 1, 0]]], **{"epsilon": 0.99} | settings)
    assert_close(dense(method), diagonal(*kept), atol=1e-6, rtol=0)


def row(*values):
    return torch.tensor([values], dtype=torch.float64)


@pytest.mark.parametrize(("name", "weak"), [("sgp+gpcns", 0.891259), ("trgp+gpcns", 0.891259), ("gpm+gpcns", 1)])
def test_the_combined_cut(name, weak):
    gradient, slanted = row(1, 0), features(1)._replace(basis_IK=row(0.5, 3**0.5 / 2).T)
    first = one_layer(name, 2, [(gradient, slanted)], epsilon=0.99, alpha=5)
    assert first.operators()["0"].strength_K.tolist() == [1, 1]

    first.commit(first.remember({"0": (0 * gradient, features(0, 0))}))  # the same spaces, after a second task
    basis, strength = vars(first.operators()["0"]).values()
    assert_close(basis[:, 0].abs(), row(3**0.5 / 2, 0.5)[0])
    assert strength.tolist() == pytest.approx([1, weak], abs=1e-6)


def test_sgp_counts_a_feature_once_for_each_task_and_trgp_once():
    tasks = [(row(0, 0, 1), features(1, 0, 0)), (row(0, 0, 0), features(1, 1, 0))]
    settings = {"epsilon": 1, "alpha": 0}
    assert_close(dense(one_layer("sgp+gpcns", 3, tasks, **settings)), diagonal(0, 1 - 0.5**0.5, 1 - 0.5**0.5))
    assert_close(dense(one_layer("trgp+gpcns", 3, tasks, **settings)), diagonal(0, 0, 0))
