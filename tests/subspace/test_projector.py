import pytest
import torch
from torch.testing import assert_close

from hf_nullspace.subspace.projector import Dense, Hard, Projector, Thin, project, thin_products


def orthonormal(size, rank):
    return torch.linalg.qr(torch.randn(size, rank, dtype=torch.float64)).Q


@pytest.mark.parametrize("rank", range(1, 13))
def test_thin_and_dense_forms_agree_and_contract(rank):
    torch.manual_seed(rank)
    S, strength, G = orthonormal(12, rank), torch.rand(rank).double(), torch.randn(5, 12).double()
    thin = Thin(S, strength)
    expected = G @ (torch.eye(12) - S @ torch.diag(strength) @ S.T)

    assert_close(thin(G), expected)
    assert_close(thin.cheapest()(G), expected)
    assert isinstance(thin.cheapest(), Thin if rank < 6 else Dense)
    assert_close(thin(G) @ S, G @ S * (1 - strength))
    assert thin(G).norm() <= G.norm()
    assert (G * thin(G)).sum() >= 0


def test_a_full_basis_gives_an_exact_zero():
    operator = Thin(orthonormal(6, 6), torch.ones(6).double()).cheapest()
    assert not operator(torch.randn(3, 6).double()).any()


def test_sides_scales_and_kernels_in_one_call():
    torch.manual_seed(0)
    M, N = torch.randn(12, 12), torch.randn(4, 4)
    shared = Dense(M)
    changes = [torch.randn(4, 12), torch.randn(12, 4), torch.randn(12, 4), torch.randn(5, 3, 2, 2)]
    settings = [(shared, "input", 2), (Dense(N), "input", 1), (shared, "output", 3), (shared, "input", 1)]
    projectors = [
        Projector(G, P, "gradient", side, scale) for G, (P, side, scale) in zip(changes, settings, strict=True)
    ]

    expected = [2 * changes[0] @ M, changes[1] @ N, 3 * M.T @ changes[2], (changes[3].view(5, 12) @ M).view(5, 3, 2, 2)]
    assert_close(project(projectors, changes), expected)


@pytest.mark.parametrize("rank", [0, 2, 5, 6])
def test_a_hard_projector_keeps_the_narrower_basis(rank):
    basis, G = orthonormal(6, rank).float(), torch.randn(4, 6)
    hard = Hard.blocking(basis)
    assert_close(hard(G), G - G @ basis @ basis.T)
    assert hard.basis_IK.shape[1] == min(rank, 6 - rank)


def test_thin_operators_of_one_shape_give_in_a_batch_what_each_gives_alone():
    torch.manual_seed(0)
    shapes = [(12, 3, 5), (12, 3, 5), (12, 3, 4), (9, 2, 5), (12, 3, 5)]
    rows = {
        Thin(orthonormal(size, rank), torch.rand(rank).double()): torch.randn(count, size).double()
        for size, rank, count in shapes
    }
    expected = {operator: operator(G) for operator, G in rows.items()}

    done = thin_products(rows)

    assert list(done) == [list(rows)[index] for index in (0, 1, 4)]
    for operator, result in done.items():
        assert_close(result, expected[operator])
        assert_close(operator(rows[operator]), expected[operator])
