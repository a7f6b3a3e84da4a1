import math
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from transformers import TrainerCallback, TrainerControl

from hf_nullspace import NullSpaceTrainer, UsageError
from hf_nullspace.runtime import graphs
from hf_nullspace.training.plateau import Plateau
from tests.support import assert_identical, colours, start, state_of


def follow(losses, rate, patience, factor, min_rate):
    """The rate of each epoch, and the epoch whose weights are kept. Epoch n leaves the weight n."""
    model, losses = torch.nn.Linear(1, 1), iter(losses)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    call, rates = (SimpleNamespace(learning_rate=rate), None, TrainerControl()), []
    plateau = Plateau(lambda: next(losses), patience, factor, min_rate)
    plateau.on_train_begin(*call, model=model)
    while not call[2].should_training_stop:
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), scheduler.step()
        assert optimizer.param_groups[0]["lr"] == rates[-1]
        model.weight.data.fill_(len(rates))
        plateau.on_epoch_end(*call, lr_scheduler=scheduler)
    plateau.on_train_end(*call)
    return rates, model.weight.item()


@pytest.mark.parametrize(
    ("schedule", "epochs"), [((0.05, 6, 2, 5e-5), 61), ((0.01, 6, 2, 1e-5), 61), ((0.1, 5, 3, 1e-3), 26)]
)
def test_a_constant_loss_stops_where_the_papers_schedule_does(schedule, epochs):
    rates, kept = follow([1.0] * 200, *schedule)
    assert (len(rates), kept) == (epochs, 1)


def test_patience_restarts_with_each_lowest_loss_and_nan_is_none():
    assert follow([math.nan, 3, 4, 2, 2, math.nan, 5, 5], 1, 2, 2, 0.3) == ([1] * 6 + [0.5] * 2, 4)
    with pytest.raises(UsageError, match="no validation loss is finite"):
        follow([math.nan] * 9, 1, 2, 2, 0.3)


class Batches(TrainerCallback):
    def on_train_begin(self, args, state, control, train_dataloader, **kwargs):
        self.epochs = [list(train_dataloader.batch_sampler) for _ in range(2)]
        self.rows = train_dataloader.dataset.indices


def test_validation_images_stay_out_and_a_lone_image_joins_the_batch_before():
    seen = Batches()
    start("lenet", "finetune", validation_share=0.15).learn(colours()["train"].select(range(20)), callbacks=[seen])
    assert sorted(set(range(20)) - set(seen.rows)) == [1, 18, 19]  # how RandomState(0).permutation(20) begins
    assert [len(batch) for batch in seen.epochs[0]] == [8, 9]
    assert seen.epochs[0] != seen.epochs[1] and sorted(row for batch in seen.epochs[1] for row in batch) == [*range(17)]


@pytest.mark.parametrize("method", ["gpm", "sgp", "trgp", "cgp", "gpcns", "gpm+gpcns", "sgp+gpcns", "trgp+gpcns"])
def test_the_first_task_is_plain_sgd(method, tasks):
    plain, classifier = start("alexnet", "finetune", max_steps=2), start("alexnet", method, max_steps=2)
    plain.learn(tasks[0], assess=False), classifier.learn(tasks[0], assess=False)
    assert_identical(classifier.state.weights | classifier.state.head, plain.state.weights | plain.state.head)


@pytest.mark.parametrize("settings", [{}, {"bf16": True}, {"optim_args": "momentum=0.9", "weight_decay": 0.1}])
def test_blocked_directions_do_not_move(settings, tasks):
    classifier = start("alexnet", "gpm", learning_rate=0.05, **settings)
    classifier.learn(tasks[0], assess=False)
    before = classifier.state
    classifier.learn(tasks[1], assess=False)
    for layer in ("trunk.conv2", "trunk.fc1", "trunk.fc2"):
        change = (classifier.state.weights[f"{layer}.weight"] - before.weights[f"{layer}.weight"]).flatten(1).double()
        assert (change @ before.memory()[f"{layer}/features/basis"]).norm() < 1e-3 * change.norm()


def two_tasks(method, tasks, **settings):
    classifier = start("alexnet", method, bf16=False, **settings)
    classifier.learn(tasks[0], assess=False), classifier.learn(tasks[1], assess=False)
    return classifier


@pytest.mark.parametrize("method", ["gpcns", "trgp+gpcns"])
def test_the_cheap_forms_give_the_plain_result(method, tasks):
    """Clipping rules the cheap forms out, even at a norm that is never reached."""
    fast, plain = (two_tasks(method, tasks, max_steps=2, max_grad_norm=norm) for norm in (0, 1e9))
    assert_close(plain.state.weights, fast.state.weights, atol=2e-5, rtol=1e-3)


def test_whole_steps_on_static_batches_give_the_loops_result(tasks, monkeypatch):
    """All of the GPU's path but the graph itself, whose stand-in runs the recorded function again."""
    settings = {"per_device_train_batch_size": 5, "num_train_epochs": 4, "validation_share": 0.2, "patience": 1}
    plain, recorded = two_tasks("gpcns", tasks, **settings), []
    monkeypatch.setattr(NullSpaceTrainer, "can_capture", lambda self: True)
    monkeypatch.setattr(graphs, "capture", lambda function: recorded.append(function) or function)
    assert_identical(state_of(two_tasks("gpcns", tasks, **settings)), state_of(plain))
    assert len(recorded) >= 4  # two shapes of batch in each task


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method_args": {"samples": 1}}, "samples=1 is too few"),
        ({"per_device_train_batch_size": 1}, "too few for a conv net"),
        ({"adapter_bottleneck": 8}, "Leave out adapter_bottleneck"),
        ({"validation_share": 5}, "for 5% write 0.05"),
        ({"model_revision": "main"}, "random weights"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        start("alexnet", "gpcns", **settings)


def test_a_task_of_one_class_is_refused(tasks):
    with pytest.raises(UsageError, match="needs two classes"):
        start("lenet", "gpcns").learn(tasks[0]["train"].select([0, 2]))
