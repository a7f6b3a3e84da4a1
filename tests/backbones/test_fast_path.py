"""The fast path beside the stock model."""

import copy

import pytest
import torch
from peft import get_peft_model, set_peft_model_state_dict
from torch.testing import assert_close
from transformers import AutoModel, AutoTokenizer

from hf_nullspace import NullSpaceAdapterConfig
from hf_nullspace.backbones.text import class_prompt
from hf_nullspace.runtime.precision import in_float32
from tests.support import start

PROMPTS = ["a cat", "a much longer prompt", "bee"]


def build(checkpoint, dtype):
    """The backbone, and stock PEFT with the same adapter weights."""
    torch.manual_seed(0)
    backbone = start(checkpoint, "finetune", adapter_dropout=0, bf16=dtype == torch.bfloat16).backbone
    state = {name: torch.randn_like(tensor) * 0.2 for name, tensor in backbone.weights().items()}
    backbone.load_weights(state)
    stock = get_peft_model(AutoModel.from_pretrained(checkpoint), NullSpaceAdapterConfig(bottleneck=8, dropout=0))
    set_peft_model_state_dict(stock, state)
    return backbone, stock


def logits(backbone, pixel_values):
    text = backbone.text
    return text.linear(text.features(text.tokenize(PROMPTS)))(torch.nn.functional.normalize(backbone(pixel_values)))


def gradient(loss, model):
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])]
    )


def relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.06)])
def test_logits_and_gradients_match_the_stock_model(checkpoint, dtype, tolerance):
    model, stock = build(checkpoint, dtype)
    pixel_values, labels = torch.randn(6, 3, 32, 32), torch.arange(6) % 3
    input_ids = AutoTokenizer.from_pretrained(checkpoint)(PROMPTS, padding="max_length", max_length=40)["input_ids"]
    expected = stock(input_ids=torch.tensor(input_ids), pixel_values=pixel_values).logits_per_image

    actual = logits(model, pixel_values)
    with torch.no_grad():
        assert relative_error(logits(model, pixel_values), expected) < tolerance
    assert relative_error(actual, expected) < tolerance
    expected_gradient = gradient(torch.nn.functional.cross_entropy(expected, labels), stock)
    assert (
        relative_error(gradient(torch.nn.functional.cross_entropy(actual, labels), model), expected_gradient)
        < tolerance
    )


def test_in_float32_rounds_nothing_but_the_stored_weights(checkpoint):
    model, stock = build(checkpoint, torch.bfloat16)
    stock.load_state_dict(model.network.state_dict())
    before, pixel_values = copy.deepcopy(model.state_dict()), torch.randn(2, 3, 32, 32)

    with in_float32(model):
        actual = logits(model, pixel_values)
    expected = stock(input_ids=model.text.tokenize(PROMPTS), pixel_values=pixel_values).logits_per_image
    assert_close(actual, expected, atol=1e-4, rtol=0)
    assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_used_backbone_can_be_copied(checkpoint):
    model, pixel_values = build(checkpoint, torch.bfloat16)[0], torch.randn(2, 3, 32, 32)
    expected = logits(model, pixel_values)
    assert torch.equal(logits(copy.deepcopy(model), pixel_values), expected)


@pytest.mark.parametrize(
    ("name", "words"),
    [("001.Black_footed_Albatross", "Black footed Albatross"), ("3.5 mm jack", "3.5 mm jack"), ("{0}", "{0}")],
)
def test_names_become_words(name, words):
    assert class_prompt("a {}.", name) == f"a {words}."
