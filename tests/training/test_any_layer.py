"""Linear maps that are no `nn.Linear`, padded batches, and loss scaling."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel

from hf_nullspace import UsageError, protect
from hf_nullspace.rules import create_rule

EXACT = {"gpm": {"epsilon": 1}, "sgp": {"epsilon": 1, "alpha": 1e9}}
EXACT |= {"nullspace_lora": {"input_softness": 1e-7, "output_softness": 1e3}, "soft_nullspace": {"softness": 1e-4}}


def gpt2():
    torch.manual_seed(0)
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    config = GPT2Config(vocab_size=20, n_embd=32, n_layer=1, n_head=2, tie_word_embeddings=False, **dropout)
    model = GPT2LMHeadModel(config)
    model.transformer.wte.requires_grad_(False), model.transformer.wpe.requires_grad_(False)
    return model, lambda ids: model(ids).logits, torch.arange(8).view(2, 1, 4)


def encoder_layer():
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(32, 2, 48, dropout=0)
    return model, model, torch.randn(2, 4, 1, 32)


def cross_attention():
    torch.manual_seed(0)
    model = nn.ModuleDict({"attention": nn.MultiheadAttention(32, 2, kdim=24, vdim=16, batch_first=True)})
    return model, lambda x: model.attention(x[:, :2], x[..., :24], value=x[..., 16:])[0], torch.randn(2, 1, 4, 32)


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize("build", [gpt2, encoder_layer, cross_attention])
@pytest.mark.parametrize("method", ["gpm", "sgp", "nullspace_lora", "soft_nullspace"])
def test_every_matrix_learns_and_old_outputs_stay(build, method):
    model, run, (old, new) = build()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    protect(model, optimizer, method, **EXACT[method]).end_task([old], lambda x: run(x)[..., 0].mean())
    before, outputs = copy.deepcopy(model), (run(old), run(new))
    step(optimizer, run(new)[..., 0].mean())

    assert (run(old) - outputs[0]).norm() < 1e-3 * (run(new) - outputs[1]).norm()
    for (name, now), then in zip(model.named_parameters(), before.parameters(), strict=True):
        assert torch.equal(now, then) == (now.ndim == 1 or not now.requires_grad), name


@pytest.mark.parametrize("build", [gpt2, encoder_layer])
@pytest.mark.parametrize("method", ["gpcns", "owm"])
def test_gradients_and_mean_inputs_reach_every_matrix(build, method):
    model, run, (old, _) = build()
    optimizer = torch.optim.SGD(model.parameters())
    handle = protect(model, optimizer, method)
    step(optimizer, run(old)[..., 0].mean())
    handle.end_task([old], lambda x: run(x)[..., 0].mean())
    step(optimizer, run(old)[..., 0].mean())
    matrices = {parameter for parameter in model.parameters() if parameter.ndim > 1 and parameter.requires_grad}
    assert {projector.weight for projector in handle.method.projectors(optimizer)} == matrices


def test_an_embedding_is_refused_until_it_is_excluded():
    model, run, (old, new) = gpt2()
    optimizer = torch.optim.SGD(model.requires_grad_().parameters())
    with pytest.raises(UsageError, match=r"transformer\.wte\.weight .* cannot be protected"):
        protect(model, optimizer)
    method = create_rule("gpm", {"exclude_modules": r".*\.wte|.*\.wpe\.weight"})
    protect(model, optimizer, method).end_task([old], lambda x: run(x).mean())
    before = model.transformer.wte.weight.clone()
    step(optimizer, run(new).mean())
    assert not torch.equal(model.transformer.wte.weight, before)


def padded_gpt2(size):
    model, ids = gpt2()[0], torch.arange(size)[None]
    return model, lambda: model(ids, attention_mask=ids < 4).logits[:, :4]


def padded_encoder(size, batch_first=True):
    torch.manual_seed(0)
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(32, 2, 48, 0, batch_first=batch_first), 1, None, batch_first
    )
    x, padding = torch.randn(13, 32)[:size].unsqueeze(0 if batch_first else 1), torch.arange(size)[None] >= 4
    return model, lambda: model(x, src_key_padding_mask=padding).flatten(0, 1)[:4]


@pytest.mark.parametrize("build", [padded_gpt2, padded_encoder, lambda size: padded_encoder(size, False)])
@pytest.mark.parametrize("method", ["gpm", "adam_nscl", "owm", "soft_nullspace", "nullspace_lora"])
def test_padding_counts_for_nothing(build, method):
    operators = []
    for size in (4, 13):
        model, run = build(size)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        handle = protect(model, optimizer, method)
        step(optimizer, run().sum())
        handle.end_task([None], lambda _, run=run: run().sum())
        projectors = handle.method.projectors(optimizer)
        sizes = [len(next(iter(vars(projector.operator).values()))) for projector in projectors]
        cpu = torch.device("cpu")
        operators.append(
            [p.operator.to(cpu, torch.float32)(torch.eye(n)) for p, n in zip(projectors, sizes, strict=True)]
        )
    assert operators[0]
    assert_close(*operators, atol=1e-3, rtol=0)


def test_a_penalty_is_not_divided_by_the_loss_scale():
    weights = []
    for scale in (1.0, 1024.0):
        model, run, (old, new) = encoder_layer()
        optimizer, scaler = (
            torch.optim.Adam(model.parameters(), lr=0.01, fused=True),
            torch.amp.GradScaler("cpu", scale),
        )
        protect(model, optimizer, "adam_nscl", l2=0.1).end_task([old], lambda x, run=run: run(x)[..., 0].mean())
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(run(new)[..., 0].mean()).backward()
            scaler.step(optimizer), scaler.update()
        weights.append(model.state_dict())
    assert_close(*weights)
