import pytest
import torch
from torch.testing import assert_close

from hf_nullspace.subspace.spectrum import Spectrum, accumulate, importance, top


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
