"""ER with a reservoir, A-GEM and FS-DGPM."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hf_nullspace import UsageError, protect
from hf_nullspace.rules import create_rule
from hf_nullspace.rules.base import Progress
from hf_nullspace.rules.probe import Probe
from hf_nullspace.rules.replay import remove_conflict
from tests.support import start


def numbered(start, stop):
    return {"pixel_values": torch.arange(start, stop).float()[:, None], "labels": torch.arange(start, stop)}


@pytest.mark.parametrize(
    ("gradient", "reference", "expected"),
    [([1, -1], [0, 1], [1, 0]), ([1, 1], [0, 1], [1, 1]), ([1, -1], [0, 0], [1, -1]), ([0, -2], [1, 1], [1, -1])],
)
def test_agem_worked_numbers(gradient, reference, expected):
    grads, reference = (list(torch.tensor(values).float().split(1)) for values in (gradient, reference))
    remove_conflict(grads, reference)
    assert torch.cat(grads).tolist() == expected


def test_agem_stores_its_quota_of_each_task(tasks):
    classifier = start("lenet", "agem", {"per_task": 5}, max_steps=1)
    classifier.learn(tasks[0]), classifier.learn(tasks[1])
    assert (classifier.state.memory()["/labels"] // 2).tolist() == [0] * 5 + [1] * 5


def test_the_reservoir_is_a_uniform_sample():
    torch.manual_seed(0)
    counts = torch.zeros(20)
    for _ in range(1000):
        method = create_rule("er_res", {"capacity": 5})
        for first in range(0, 20, 4):
            method.offer(numbered(first, first + 4))
        assert torch.equal(method.memory["/images"][:, 0].long(), method.memory["/labels"])
        counts[method.memory["/labels"]] += 1
    assert counts.sum() == 5000 and (counts / 1000 - 0.25).abs().max() < 0.05


def test_replay_doubles_the_batch_and_offers_images_in_the_first_epoch_only():
    method = create_rule("er_res")
    assert method.loss(numbered(0, 8), lambda batch: len(batch["labels"])) == 8
    method.progress = Progress(epoch=1)
    labels = method.loss(numbered(10, 13), lambda batch: batch["labels"])
    assert labels[:3].tolist() == [10, 11, 12] and len(labels) == 6 and labels[3:].max() < 8
    assert method.stored_images() == 8


def test_fs_dgpm_takes_its_gradient_after_two_clamped_steps_within_the_protected_space():
    model = nn.Sequential(nn.Linear(2, 1, bias=False))
    weight = nn.init.constant_(model[0].weight, 1)

    def loss_fn(batch):
        return model(batch["pixel_values"]).square().mean() / 2

    method = create_rule("fs_dgpm", {"ascent_rate": 0.2})
    method.memory = {"0/features/basis": torch.eye(2).double()[:, :1], "0/strength": torch.ones(1).double()}
    method.num_tasks, method.progress = 1, Progress(epoch=1, rate=0.5)
    method.prepare(Probe(model, None, loss_fn))
    inputs = torch.tensor([[1.0, 0], [1, 0], [2, 1], [2, 1]])
    loss = method.loss({"pixel_values": inputs, "labels": torch.zeros(4)}, None)
    loss.backward()

    # The first half's gradient is (1, 0). The second's is (6.4, 3.2): only its first entry counts, clamped to 2.
    points = torch.tensor([[1.1, 1], [1.3, 1]])
    assert_close(loss, (points @ inputs.T).square().mean() / 2)
    assert_close(weight.grad[0], (points @ inputs.T @ inputs / 4).mean(0))
    assert weight.tolist() == [[1, 1]]


@pytest.mark.parametrize("name", ["er_res", "agem", "fs_dgpm", "cgp", "trgp"])
def test_a_plain_loop_refuses_methods_that_need_more(name):
    layer = nn.Linear(2, 2)
    with pytest.raises(UsageError, match="through ContinualClassifier"):
        protect(layer, torch.optim.SGD(layer.parameters()), name)
