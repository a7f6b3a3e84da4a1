"""`NullSpaceTrainer` as `ContinualClassifier` runs it: the papers' warm-up, and nothing on standard output."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainerState

from hf_nullspace.methods.probe import Probe, count_examples
from hf_nullspace.runtime.distributed import total
from hf_nullspace.training.trainer import NullSpaceTrainer


class TaskTrainer(NullSpaceTrainer):
    ends_task = False  # `Method.learn` does, when it has settled on the weights

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.remove_callback(PrinterCallback)
        if self.pop_callback(ProgressCallback) and self.is_world_process_zero():
            self.add_callback(_StepBar())

    def create_scheduler(self, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        """Warm-up step i of W uses (i + 1) / W of the rate. The stock i / W would waste a task's first step."""
        scheduler = super().create_scheduler(num_training_steps, *args, **kwargs)
        warmup = self.args.get_warmup_steps(num_training_steps)
        if isinstance(scheduler, LambdaLR):
            epochs = self.args.num_train_epochs or 1
            length = math.ceil(num_training_steps / epochs)
            factors: list[Any] = [
                partial(self._rate, factor, warmup, length, epochs) for factor in scheduler.lr_lambdas
            ]
            self.lr_scheduler = LambdaLR(scheduler.optimizer, factors)
        return self.lr_scheduler

    def _rate(self, stock: Callable[[int], float], warmup: int, length: int, epochs: float, step: int) -> float:
        return stock(step + 1 if step < warmup else step) * self.method.rate_in(step // length, epochs)

    def probe(self) -> Probe:
        return replace(super().probe(), logits_fn=lambda batch: self.model(**self._prepare_inputs(batch))["logits"])

    @torch.no_grad()
    def mean_loss(self, dataset: Any, rows: Tensor) -> float:
        """The loss on these rows, in evaluation mode."""
        probe, loss = self.probe(), torch.zeros((), device=self.args.device)
        with probe.measuring(training=False):
            for batch in self.batches_of(dataset, rows):
                loss += probe.loss_fn(batch) * count_examples(batch)
        return float(total(loss)) / len(rows)

    def _gradients_undisturbed(self) -> bool:
        return not self.args.max_grad_norm


class _StepBar(TrainerCallback):
    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.bar = tqdm(total=state.max_steps, desc="Training", unit="step", leave=False)

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"]:
            self.bar.set_postfix(loss=f"{kwargs['logs']['loss']:.3g}", refresh=False)

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.bar.close()
