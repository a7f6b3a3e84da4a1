import copy

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from transformers import Trainer, TrainerCallback, TrainingArguments

from hf_nullspace import NullSpaceTrainer, UsageError, protect
from hf_nullspace.rules.base import Rule
from tests.support import assert_identical


class Net(nn.Module):
    """Its `**kwargs` make the stock `Trainer` skip the division by the accumulation steps."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(24, 6), nn.Tanh(), nn.Linear(6, 3))

    def forward(self, x, labels, **kwargs):
        logits = self.layers(x)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def task(seed, size=22):
    generator = torch.Generator().manual_seed(seed)
    x, labels = torch.randn(size, 24, generator=generator), torch.randint(3, (size,), generator=generator)
    return Dataset.from_dict({"x": x, "labels": labels, "unused": ["text"] * size})


@pytest.fixture
def arguments(tmp_path):
    defaults = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "learning_rate": 0.05}
    return lambda **options: TrainingArguments(tmp_path, **defaults | options)


def two_tasks(args, method="gpcns", **method_args):
    model = Net()
    first = NullSpaceTrainer(model, args, train_dataset=task(0), method=method, method_args=method_args)
    first.train()
    NullSpaceTrainer(model, args, train_dataset=task(1), method=first.method).train()
    return model.state_dict()


def test_finetune_is_the_stock_trainer(arguments):
    models = Net(), Net()
    Trainer(models[0], arguments(warmup_steps=2), train_dataset=task(0)).train()
    NullSpaceTrainer(models[1], arguments(warmup_steps=2), train_dataset=task(0), method="finetune").train()
    assert_identical(models[1].state_dict(), models[0].state_dict())


@pytest.mark.parametrize("moment", ["gradient", "update"])
@pytest.mark.parametrize("max_grad_norm", [0, 0.1])
def test_accumulation_equals_one_large_batch(moment, max_grad_norm, arguments):
    # 22 examples in batches of 12: the second step has micro-batches of 4, 4 and 2.
    common = {"optim": "sgd", "max_grad_norm": max_grad_norm, "learning_rate": 0.5}
    large = two_tasks(arguments(per_device_train_batch_size=12, **common), project=moment)
    small = two_tasks(arguments(per_device_train_batch_size=4, gradient_accumulation_steps=3, **common), project=moment)
    assert_close(small, large)


@pytest.mark.parametrize("bf16", [False, True])
def test_nothing_leaks_under_accumulation_clipping_and_decay(bf16, arguments):
    args = arguments(bf16=bf16, gradient_accumulation_steps=2, max_grad_norm=0.1, weight_decay=0.1)
    model = Net()
    first = NullSpaceTrainer(model, args, train_dataset=task(0))
    first.train()
    basis, before = first.method.operators()["layers.0"].basis_IK, model.layers[0].weight.detach().clone()
    NullSpaceTrainer(model, args, train_dataset=task(1), method=first.method).train()

    change = (model.layers[0].weight - before).double()
    assert (change @ basis).norm() < 1e-5 * change.norm()


def test_it_takes_the_same_steps_as_protect(arguments):
    model = Net()
    handle = protect(model, torch.optim.SGD(model.parameters()))
    for seed in (0, 1):
        data = task(seed).select_columns(["x", "labels"]).with_format("torch")[:]
        handle.attach(optimizer := torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0))
        for _ in range(3):
            optimizer.zero_grad()
            model(**data)["loss"].backward()
            optimizer.step()
        handle.end_task([data], lambda batch: model(**batch)["loss"])

    args = arguments(per_device_train_batch_size=22, lr_scheduler_type="constant", max_grad_norm=0)
    assert_close(two_tasks(args), model.state_dict(), atol=1e-4, rtol=0)


def test_a_checkpoint_within_a_task_has_the_methods_memory(arguments, tmp_path):
    args = arguments(save_strategy="steps", save_steps=4)
    unbroken = two_tasks(args)

    resumed = NullSpaceTrainer(Net(), args, train_dataset=task(1))
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert resumed.method.num_tasks == 2
    assert_identical(resumed.model.state_dict(), unbroken)


def test_callbacks_evaluation_and_streams_work(arguments):
    class Count(TrainerCallback):
        steps = 0

        def on_optimizer_step(self, *args, **kwargs):
            self.steps += 1

    count, stream = Count(), task(0).to_iterable_dataset()
    trainer = NullSpaceTrainer(Net(), arguments(max_steps=5), train_dataset=stream, callbacks=[count])
    trainer.train()
    data = task(1).select_columns(["x", "labels"]).with_format("torch")[:]
    assert count.steps == 5 and len(trainer.method.operators()) == 2
    assert trainer.evaluate(task(1))["eval_loss"] == pytest.approx(trainer.model(**data)["loss"].item())


def test_a_method_can_change_the_loss(arguments):
    class Ascend(Rule):
        def loss(self, batch, loss_fn):
            return -loss_fn(batch)

    trainer = NullSpaceTrainer(Net(), arguments(), train_dataset=task(0), method=Ascend(None))
    before = trainer.evaluate(task(0))["eval_loss"]
    trainer.train()
    assert trainer.evaluate(task(0))["eval_loss"] > before + 0.5


def test_divergence_stops_before_the_memory_changes(arguments):
    trainer = NullSpaceTrainer(Net(), arguments(), train_dataset=task(0).map(lambda row: {"x": [float("nan")] * 24}))
    before = copy.deepcopy(trainer.method.state_dict())
    with pytest.raises(UsageError, match="diverged"):
        trainer.train()
    assert_identical(trainer.method.state_dict(), before)


def test_the_memory_stays_with_the_model_and_is_saved_with_it(arguments, tmp_path):
    model, reloaded = Net(), Net()
    first = NullSpaceTrainer(model, arguments(), train_dataset=task(0))
    first.train()
    first.save_model(tmp_path / "saved")
    reloaded.load_state_dict(load_file(tmp_path / "saved/model.safetensors"))
    NullSpaceTrainer(model, arguments(), train_dataset=task(1), method="gpcns").train()
    NullSpaceTrainer(reloaded, arguments(), train_dataset=task(1), memory=tmp_path / "saved").train()
    for each in (model, reloaded):
        assert_identical(each.state_dict(), two_tasks(arguments()))
