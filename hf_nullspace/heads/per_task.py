"""A conv net's heads: one linear layer for each task, among whose classes alone it chooses."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from hf_nullspace.backbones.base import Update
from hf_nullspace.backbones.linear import Linear
from hf_nullspace.backbones.task import Task
from hf_nullspace.errors import require
from hf_nullspace.heads.base import Head, Outcome
from hf_nullspace.heads.stage import Stage


class PerTaskModel(nn.Module):
    """The cross-entropy of each image within its own task's head. Labels and logits are by class id.

    Args:
        weight_CD: The heads of all tasks.
        first: The first class id whose head trains. Earlier heads are not even computed.
    """

    tasks_C: Tensor

    def __init__(self, backbone: Any, weight_CD: Tensor, task_sizes: list[int], first: int) -> None:
        super().__init__()
        self.trunk, self.first, self.config = backbone.trunk, first, backbone.config
        self.heads = nn.Parameter(weight_CD[first:].to(backbone.device, copy=True))
        self.register_buffer("tasks_C", torch.repeat_interleave(torch.tensor(task_sizes)).to(backbone.device))

    def forward(self, pixel_values: Tensor, labels: Tensor) -> dict[str, Tensor]:
        with nullcontext() if self.training else torch.autocast(pixel_values.device.type, enabled=False):
            logits = nn.functional.pad(self.trunk(pixel_values) @ self.heads.mT, (self.first, 0)).float()
        logits = logits.masked_fill(self.tasks_C != self.tasks_C[labels, None], -torch.inf)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class PerTaskHead(Head):
    """The task's classes get new rows. Old rows train too only where their images are replayed."""

    def stages(self, task: Task) -> Iterator[Stage]:
        require(
            min(task.task_sizes[task.index :]) > 1, "A conv net's task needs two classes, for its head to tell apart."
        )
        backbone, first = task.backbone, 0 if task.replays else task.num_old
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(task.seed)
            new_CD = backbone.architecture.initialise(torch.empty(len(task.classes) - task.num_old, backbone.size))
        weight_CD = torch.cat([self.linear.weight, new_CD]) if self.linear else new_CD
        model = PerTaskModel(backbone, weight_CD, task.task_sizes, first)
        yield Stage(model, task.labels, whole_batches=True)
        self._weight_CD = torch.cat([weight_CD[:first], model.heads.detach().cpu()])

    def fitted(self, task: Task, update: Update) -> Outcome:
        return Outcome(Linear(self._weight_CD, torch.zeros(len(self._weight_CD))))

    def scores(self, z_BD: Tensor) -> Tensor:
        assert self.linear
        return self.linear.to(z_BD.device)(z_BD)
