"""Adam-NSCL and OWM."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import TrainerCallback

from hf_nullspace import protect
from hf_nullspace.rules.adam_nscl import null_space
from hf_nullspace.rules.base import Progress
from hf_nullspace.rules.owm import narrowed
from tests.rules.support import diagonal, features
from tests.support import start


def test_adam_nscl_worked_numbers():
    operator, scale = null_space(features(100, 5, 1), a=10)
    assert_close(scale * operator(torch.eye(3).double()), diagonal(0, 1, 1) / 2**0.5)
    operator, scale = null_space(features(100, 5, 1, 0), a=10)  # a direction under the floor is free, and not e_min
    assert_close(scale * operator(torch.eye(4).double()), diagonal(0, 1, 1, 1) / 3**0.5)
    assert null_space(features(0, 0, 0, 0), a=10)[1] == 0.5


def test_adam_nscl_projects_adams_finished_step_over_all_tasks():
    layer = nn.Linear(3, 1, bias=False)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
    handle = protect(layer, optimizer, "adam_nscl")
    for inputs in (diagonal(10, 0, 0), diagonal(0, 2, 1)):
        handle.end_task([inputs.float()], lambda x: layer(x).sum())
    before = layer.weight.detach().clone()
    layer(torch.tensor([1.0, 5, -9])).backward()
    optimizer.step()
    assert_close(layer.weight - before, torch.tensor([[0, -0.1, 0.1]]) / 2**0.5)


def test_adam_nscl_holds_norms_by_their_fisher_information():
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    bias, optimizer = model[1].bias, torch.optim.SGD(model.parameters(), lr=1)
    handle = protect(model, optimizer, "adam_nscl", norm_penalty=0.01)
    for value, slope in [(1.0, 1.0), (3.0, 2.0)]:  # batches of 4, so F = 4 slope²
        bias.data.fill_(value)
        handle.end_task([torch.ones(4, 2)] * 2, lambda x, slope=slope: slope * model(x).mean(0).sum())
    bias.data.fill_(5)
    bias.grad = torch.zeros(2)
    optimizer.step()
    assert bias.tolist() == pytest.approx([5 - 0.01 * 2 * (4 * (5 - 1) + 16 * (5 - 3))] * 2)


def test_adam_nscl_has_its_own_rates_on_a_conv_net(tasks):
    class Rates(TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **kwargs):
            rates = {p: group["lr"] for group in optimizer.param_groups for p in group["params"]}
            self.seen = [rates[p] for p in (model.heads, model.trunk.norm1.bias, model.trunk.conv1.weight)]

    classifier, rates = start("alexnet", "adam_nscl", max_steps=1), Rates()
    for task, trunk in zip(tasks, [1e-4, 5e-5], strict=False):
        classifier.learn(task, callbacks=[rates], assess=False)
        assert rates.seen == pytest.approx([1e-3, 5e-4, trunk])


def test_owm_worked_numbers():
    layer = nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    handle = protect(layer, optimizer, "owm")
    for kept in (1 / 2, 1 / 3):
        before = layer.weight.detach().clone()
        layer(torch.tensor([[1.0, 1], [1, -1]]))[0].backward()  # the mean input is (1, 0), and the gradient (1, 1)
        optimizer.step(), optimizer.zero_grad()
        assert_close(handle.state_dict()["/projector"], diagonal(kept, 1))
        assert_close(before - layer.weight, torch.tensor([[kept, 1]]))


def test_owm_lowers_beta_over_the_task_and_counts_each_patch():
    layer = nn.Conv2d(1, 1, 1)
    handle = protect(layer, optimizer := torch.optim.SGD(layer.parameters()), "owm", conv_beta=0.01)
    handle.method.progress = Progress(share=0.5)
    layer(torch.tensor([[0.0, 4], [2, 0]]).view(2, 1, 1, 2)).sum().backward()  # the mean map is (1, 2)
    optimizer.step()
    assert handle.state_dict()["/projector"].item() == pytest.approx(1 / (1 + 5 / 0.1))


@pytest.mark.parametrize("count", [1, 4, 30])
def test_owm_in_blocks_is_the_papers_loop_and_its_closed_form(count):
    torch.manual_seed(count)
    steps, identity = torch.randn(3, count, 6).double(), torch.eye(6).double()
    blocks = looped = identity
    for rows in steps:
        blocks = narrowed(blocks, rows, 0.3)
        for r in rows:
            looped = looped - torch.outer(looped @ r, looped @ r) / (0.3 + r @ looped @ r)
    assert_close(blocks, looped)
    assert_close(blocks, torch.linalg.inv(identity + steps.flatten(0, 1).T @ steps.flatten(0, 1) / 0.3))
