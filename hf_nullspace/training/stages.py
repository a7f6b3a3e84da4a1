"""Training one stage of a classifier's task: its validation split, its arguments, and nothing on standard output."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainerState

from hf_nullspace.backbones.task import Task
from hf_nullspace.data.cache import TrainingImages
from hf_nullspace.errors import require
from hf_nullspace.heads.stage import Stage
from hf_nullspace.rules.base import Rule
from hf_nullspace.rules.probe import Probe, count_examples
from hf_nullspace.runtime.allocator import reusing_freed_memory
from hf_nullspace.runtime.distributed import total
from hf_nullspace.runtime.hardware import Hardware
from hf_nullspace.runtime.progress import progress_bar
from hf_nullspace.training.arguments import training_arguments
from hf_nullspace.training.plateau import Plateau
from hf_nullspace.training.trainer import NullSpaceTrainer


def train_stage(
    stage: Stage, number: int, rule: Rule, task: Task, callbacks: Sequence[TrainerCallback]
) -> tuple[Probe, dict[str, Any]]:
    """Train a task's stage of this number. Returns a view of the trained model, and the facts for the report."""
    settings, hardware = {**task.settings, **stage.settings}, task.backbone.hardware
    if stage.features is not None:  # such a model is small, and a logit scale of 100 would magnify 16-bit rounding
        require(not settings["validation_share"], "This method has no use for validation_share.")
        hardware = Hardware(hardware.device, torch.float32)
    rows = torch.arange(len(stage.labels)) if stage.rows is None else stage.rows
    # The papers' split: it depends on the order of the images alone, and not on the seed.
    order = torch.from_numpy(np.random.RandomState(0).permutation(len(rows)))
    count = int(settings["validation_share"] * len(rows))
    count = count if 2 <= count <= len(rows) - 2 else 0
    validation, rows = rows[order[:count]], rows[order[count:].sort().values]

    args = training_arguments(settings, hardware, task.index, len(rows))
    args.seed += number
    with reusing_freed_memory():
        data = Subset(stage.dataset(task, settings["min_crop_area"]), rows.tolist())
        trainer = NullSpaceTrainer(
            stage.model, args, TrainingImages.collate, data, callbacks=list(callbacks), method=rule, stage=stage
        )
        trainer.remove_callback(PrinterCallback)
        if trainer.pop_callback(ProgressCallback) and trainer.is_world_process_zero():
            trainer.add_callback(_StepBar())
        if count:
            plain, generator = stage.dataset(task), task.generator()

            def validation_loss() -> float:
                """Under batch statistics it depends on the batches, which the papers' programs draw anew each time."""
                return _mean_loss(trainer, plain, validation[torch.randperm(count, generator=generator)])

            schedule = (settings[key] for key in ("patience", "lr_factor", "min_learning_rate"))
            trainer.add_callback(Plateau(validation_loss, *schedule))
        output = trainer.train()
    return trainer.probe(), {
        "steps": output.global_step,
        "batch_size": args.train_batch_size,
        "loss": output.training_loss,
    }


@torch.no_grad()
def _mean_loss(trainer: NullSpaceTrainer, dataset: Any, rows: Tensor) -> float:
    probe, loss = trainer.probe(), torch.zeros((), device=trainer.args.device)
    with probe.measuring(training=False):
        for batch in trainer.batches_of(dataset, rows):
            loss += probe.loss_fn(batch) * count_examples(batch)
    return float(total(loss)) / len(rows)


class _StepBar(TrainerCallback):
    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.bar = progress_bar(None, "Training", total=state.max_steps, unit="step")

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"]:
            self.bar.set_postfix(loss=f"{kwargs['logs']['loss']:.3g}", refresh=False)

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.bar.close()
