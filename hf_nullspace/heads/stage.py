"""One run of the trainer, as data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from hf_nullspace.backbones.task import Task


@dataclass(frozen=True)
class Stage:
    model: nn.Module
    """It maps a batch to its `loss` and any `logits`, all within `forward`, where autocast and DDP expect that."""
    labels: Tensor
    """Of the task's images, or of `features`."""
    rows: Tensor | None = None
    """Those to train on; by default, all."""
    features: Tensor | None = None
    """Fixed inputs in place of the images. Such a stage runs in float32, and decays all its parameters."""
    whole_batches: bool = False
    """The model normalises over its batch, so none may be padded or have one image."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Training settings for this stage alone."""
    rate_in: Callable[[int, float], float] = lambda epoch, epochs: 1.0
    """A factor on the learning rate, for a published schedule that `TrainingArguments` cannot state."""
    extend: Callable[[Any, int, int], Any] = lambda batch, epoch, steps: batch
    """Adds to a training batch, given the epoch and the number of steps in one."""

    def dataset(self, task: Task, min_crop_area: float = 1) -> Dataset[Any]:
        """It answers a batch of indices with a finished batch."""
        in_workers = bool(task.settings.get("dataloader_num_workers"))
        if self.features is None:
            return task.images.training_set(self.labels, min_crop_area, in_workers)
        return _Rows({"features": self.features, "labels": self.labels}, "cpu" if in_workers else task.backbone.device)


class _Rows(Dataset[Any]):
    def __init__(self, columns: dict[str, Tensor], device: torch.device | str) -> None:
        self.columns = {key: tensor.to(device) for key, tensor in columns.items()}

    def __len__(self) -> int:
        return len(self.columns["labels"])

    def __getitems__(self, indices: list[int]) -> dict[str, Tensor]:
        return {key: tensor[indices] for key, tensor in self.columns.items()}
