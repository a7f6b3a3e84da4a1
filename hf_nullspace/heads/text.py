"""Scoring each class by the text of its name, and the cross-entropy that trains a backbone's adapter."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hf_nullspace.backbones.base import Backbone, Update
from hf_nullspace.backbones.linear import Linear
from hf_nullspace.backbones.task import Task
from hf_nullspace.heads.base import Head, Outcome
from hf_nullspace.heads.stage import Stage

logger = logging.getLogger(__name__)


class TaskModel(nn.Module):
    """The cross-entropy of the logits that `scorer` gives unit embeddings."""

    def __init__(self, backbone: Any, scorer: Callable[[Tensor], Tensor] | Linear) -> None:
        super().__init__()
        self.backbone, self.scorer, self.config = backbone, scorer, backbone.base.config

    def forward(self, pixel_values: Tensor, labels: Tensor, prefix: Tensor | None = None) -> dict[str, Tensor]:
        logits = self.scorer(nn.functional.normalize(self.backbone(pixel_values, prefix), dim=-1))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

    def activation_checkpointing_enable(self, **options: Any) -> None:
        self.backbone.base.activation_checkpointing_enable(**options)

    def gradient_checkpointing_enable(self, **options: Any) -> None:
        """Its name in the older releases of transformers."""
        self.backbone.base.gradient_checkpointing_enable(**options)


def own_classes(task: Task) -> Tensor:
    classes_C = task.labels.unique()
    if len(classes_C) > 1:
        return classes_C
    logger.warning("A task of one class has no loss of its own, so it trains against all classes so far.")
    return torch.arange(len(task.classes))


def prompt_stage(task: Task, classes_C: Tensor, names: Callable[[], Linear], rows: Tensor | None = None) -> Stage:
    """Train against the prompts of these classes. `names` gives those of all, and serves a frozen text tower."""
    backbone: Backbone = task.backbone
    text = backbone.text
    if text and text.adapts:
        ids_CT = text.tokenize([task.prompts[class_id] for class_id in classes_C.tolist()])

        def scorer(z_BD: Tensor) -> Tensor:
            return text.linear(text.features(ids_CT))(z_BD)

        model = TaskModel(backbone, scorer)
    else:
        model = TaskModel(backbone, Linear(*(part[classes_C] for part in names())).to(backbone.device))
    return Stage(model, torch.searchsorted(classes_C, task.labels), rows)


class TextHead(Head):
    def stages(self, task: Task) -> Iterator[Stage]:
        if task.can_train and task.backbone.adapts:
            yield prompt_stage(task, own_classes(task), lambda: self._names(task))

    def fitted(self, task: Task, update: Update) -> Outcome:
        return Outcome(self._names(task))

    def _names(self, task: Task) -> Linear:
        self.linear = task.backbone.text.embed_names(task.prompts, self.linear)
        return self.linear
