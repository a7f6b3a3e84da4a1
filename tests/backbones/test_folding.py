import pytest
import torch
from torch.testing import assert_close

from hf_nullspace.backbones.folding import rank_of, weighted_sum


def lora(B, A):
    return {"x.lora_A.weight": A, "x.lora_B.weight": B}


def product(factors):
    return factors["x.lora_B.weight"] @ factors["x.lora_A.weight"]


def test_the_cut_keeps_the_strongest_directions():
    terms = [(c, lora(torch.eye(3)[:, [i]], torch.eye(3)[[i]])) for i, c in enumerate([2.0, -5.0, 1.0])]
    assert_close(product(weighted_sum(terms, 2)), torch.diag(torch.tensor([2.0, -5, 0])))


@pytest.mark.parametrize("seed", range(3))
def test_under_the_limit_the_sum_is_exact_and_has_no_idle_rank(seed):
    torch.manual_seed(seed)
    first, second = (lora(torch.randn(9, 2), torch.randn(2, 7)) for _ in range(2))
    summed = weighted_sum([(0.5, first), (2, second), (1, first)], 64)
    assert rank_of(summed) == 4
    assert_close(product(summed), 1.5 * product(first) + 2 * product(second), atol=1e-4, rtol=0)
