import pytest
import torch
from torch.testing import assert_close

from hf_nullspace.subspace.spectrum import RowSum, Spectrum, accumulate, grow, importance, top


def vector(*values):
    return torch.tensor(values, dtype=torch.float64)


def gram(spectrum):
    return spectrum.rows().T @ spectrum.rows()


@pytest.mark.parametrize(
    ("threshold", "power", "count"), [(0.8, 1, 3), (0.8, 2, 2), (0.75, 1, 2), (1, 1, 4), (1.2, 2, 4)]
)
def test_top_worked_numbers(threshold, power, count):
    spectrum = Spectrum.of_rows(torch.diag(vector(1, 4, 0, 1, 2)))
    assert_close(top(spectrum, threshold, power).sigma_K, vector(4, 2, 1, 1)[:count])


def test_importance_worked_numbers():
    assert_close(importance(vector(4, 2, 1), 5), vector(1, 6 / 7, 2 / 3))
    assert_close(importance(vector(4, 2, 1), 1), vector(1, 2 / 3, 2 / 5))
    assert_close(importance(vector(4, 2, 1), 0), vector(1, 0.5, 0.25))


def test_combined_cut_worked_numbers():
    spectrum = top(Spectrum.of_rows(torch.stack([vector(1, 0), vector(0.5, 3**0.5 / 2)])), 0.99, 1)
    assert_close(spectrum.sigma_K**2, vector(1.5, 0.5))
    assert_close(spectrum.basis_IK[:, 0].abs(), vector(3**0.5 / 2, 0.5))
    assert_close(importance(spectrum.sigma_K, 5), vector(1, 0.891259), atol=1e-6, rtol=0)


@pytest.mark.parametrize("seed", range(10))
def test_chunks_and_both_gram_forms_agree_with_the_svd(seed):
    torch.manual_seed(seed)
    count, size = torch.randint(2, 30, (2,)).tolist()
    rows = torch.randn(count, size, dtype=torch.float64) * torch.logspace(0, -3, size)
    spectrum = Spectrum.empty(size)
    for chunk in rows.split(7):
        spectrum = accumulate(spectrum, chunk)

    assert_close(gram(spectrum), rows.T @ rows, atol=1e-9, rtol=0)
    assert_close(spectrum.sigma_K, torch.linalg.svdvals(rows), atol=1e-8, rtol=0)
    assert_close(spectrum.basis_IK.T @ spectrum.basis_IK, torch.eye(min(count, size)).double(), atol=1e-10, rtol=0)


def test_float32_rounding_adds_no_direction():
    torch.manual_seed(0)
    assert len(top(Spectrum.of_rows(torch.randn(128, 13) @ torch.randn(13, 256)), 1, 1).sigma_K) == 13


def test_zero_adds_nothing():
    spectrum = top(accumulate(Spectrum.empty(5), torch.zeros(3, 5)), 0.9, 1)
    assert spectrum.basis_IK.shape == (5, 0)
    assert len(importance(spectrum.sigma_K, 5)) == 0


@pytest.mark.parametrize(("threshold", "count"), [(0.9, 3), (0.4, 1), (0.5, 1), (0.8, 2), (1, 4), (1.5, 4)])
def test_grow_worked_numbers(threshold, count):
    axes = torch.eye(4).double()
    grown = grow(axes[:, :1], Spectrum.of_gram(torch.diag(vector(5, 3, 1.5, 0.5))), threshold)
    assert_close(grown.basis_IK.abs(), axes[:, :count])
    assert_close(grown.sigma_K**2, vector(5, 3, 1.5, 0.5)[:count])


@pytest.mark.parametrize("seed", range(10))
def test_grow_adds_just_enough_and_only_once(seed):
    torch.manual_seed(seed)
    old = torch.linalg.qr(torch.randn(20, seed).double()).Q
    rows = torch.randn(8 + 3 * seed, 20).double() * torch.logspace(0, -2, 20)
    basis = grow(old, Spectrum.of_rows(rows), 0.95).basis_IK

    def share(columns):
        return (rows @ columns).square().sum() / rows.square().sum()

    assert torch.equal(basis[:, :seed], old) and share(basis) >= 0.95 > share(basis[:, :-1])
    assert_close(basis.T @ basis, torch.eye(basis.shape[1]).double(), atol=1e-10, rtol=0)
    assert torch.equal(grow(basis, Spectrum.of_rows(rows), 0.95).basis_IK, basis)
    rescaled = grow(old, Spectrum.of_rows(1e-5 * rows), 0.95).basis_IK
    assert_close(rescaled @ rescaled.T, basis @ basis.T)
    if not seed:
        leading = top(Spectrum.of_rows(rows), 0.95, 2).basis_IK
        assert_close(basis @ basis.T, leading @ leading.T)


def test_grow_takes_no_rounding_error_for_a_direction():
    torch.manual_seed(0)
    inside = Spectrum.of_rows(torch.randn(50, 3).double() @ torch.randn(3, 10).double())
    assert grow(inside.basis_IK, inside, 1).basis_IK.shape == (10, 3)
    assert grow(inside.basis_IK, Spectrum.empty(10), 1).basis_IK.shape == (10, 3)
    full = torch.linalg.qr(torch.randn(10, 10).double()).Q
    assert grow(full, inside, 1, count=4).basis_IK.shape == (10, 10)


def test_a_cut_within_a_tie_has_one_size():
    turn = torch.linalg.qr(torch.randn(6, 6).double()).Q
    for rows in (torch.diag(vector(2, 1, 1, 1, 1, 0)), torch.diag(vector(2, 1, 1, 1, 1, 0)) @ turn):
        assert_close(top(Spectrum.of_rows(rows), 0.6, 1).sigma_K, vector(2, 1, 1))


@pytest.mark.parametrize("count", [0, 5, 12, 40])
def test_a_row_sum_is_the_gram_matrix_with_few_rows_or_many(count):
    rows, total = torch.randn(count, 12), RowSum(12)
    for chunk in rows.split(3):
        total.add(chunk)
    assert_close(gram(total.spectrum()), rows.double().T @ rows.double())
    assert_close(total.sum_I, rows.double().sum(0))


@pytest.mark.parametrize("rank", [0, 13, 200])
def test_a_large_gradient_has_its_own_spectrum_whatever_its_rank(rank):
    torch.manual_seed(0)
    gradient = torch.randn(700, rank) * torch.logspace(0, -2, rank) @ torch.randn(rank, 640)
    spectrum = accumulate(Spectrum.empty(640), gradient)
    assert_close(spectrum.sigma_K, torch.linalg.svdvals(gradient.double())[:rank])
    assert_close(gram(spectrum), gradient.double().T @ gradient.double(), atol=1e-4, rtol=0)
