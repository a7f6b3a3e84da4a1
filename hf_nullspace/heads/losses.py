"""What an adapter trains against under the Gaussian head.

- `prompts`: the prompts of the task's own classes, as under the text head. With no text tower, `prototypes`.
- `all_classes`: the prompts of all classes so far. With no text tower, their fixed means.
- `prototypes`: a vector for each of the task's own classes, which starts at its mean and trains too.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hf_nullspace.backbones.linear import Linear
from hf_nullspace.backbones.task import Task
from hf_nullspace.heads.stage import Stage
from hf_nullspace.heads.text import TaskModel, own_classes, prompt_stage

# The logit scale for cosines, where there are no prompts to bring their own.
_SCALE = 20.0
# Against prototypes a higher one ends the loss, and with it the learning, within a few steps.
_PROTOTYPE_SCALE = 12.0


class Prototypes(nn.Module):
    """Cosines between embeddings and the classes' vectors, both seen from the centre of the classes' means."""

    centre_D: Tensor

    def __init__(self, means_CD: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre_D", means_CD.mean(0))
        self.vectors_CD = nn.Parameter(normalize(means_CD - self.centre_D, dim=1))

    def forward(self, z_BD: Tensor) -> Tensor:
        with torch.autocast(z_BD.device.type, enabled=False):
            return _PROTOTYPE_SCALE * normalize(z_BD - self.centre_D, dim=1) @ normalize(self.vectors_CD, dim=1).mT


class ThinnedModel(TaskModel):
    """In training, the adapted layers see the first token and a random part of the others."""

    def __init__(self, backbone: Any, scorer: Prototypes, dropout: float) -> None:
        super().__init__(backbone, scorer)
        self.dropout = dropout if backbone.takes_fewer_tokens else 0

    def forward(self, pixel_values: Tensor, labels: Tensor, prefix: Tensor | None = None) -> dict[str, Tensor]:
        if self.training and self.dropout:
            tokens_BTD = self.backbone.prefix(pixel_values) if prefix is None else prefix
            priority_BT = torch.rand(tokens_BTD.shape[:2], device=tokens_BTD.device)
            priority_BT[:, 0] = 1
            kept_BT = priority_BT.topk(math.ceil((1 - self.dropout) * priority_BT.shape[1])).indices
            prefix = tokens_BTD.take_along_dim(kept_BT[..., None], 1)
        return super().forward(pixel_values, labels, prefix)


def training_stage(
    loss: str, task: Task, rows: Tensor, means_CD: Tensor, names: Linear | None, token_dropout: float = 0
) -> Stage:
    """`means_CD` are of the embedding's part of the unit features, and `names` the prompts' rows, for all classes."""
    backbone, all_C = task.backbone, torch.arange(len(task.classes))
    if loss == "all_classes":
        fixed = names or Linear(_SCALE * normalize(means_CD.float(), dim=1), torch.zeros(len(means_CD)))
        return prompt_stage(task, all_C, lambda: fixed, rows)
    if loss == "prompts" and names:
        return prompt_stage(task, own_classes(task), lambda: names, rows)
    own_C = task.labels.unique()
    classes_C = own_C if len(own_C) > 1 else all_C  # one class needs the old ones to be told from
    share = 1 if backbone.feature_size == backbone.size else 2**-0.5  # of the unit features' length
    scorer = Prototypes(means_CD[classes_C].float() / share).to(backbone.device)
    return Stage(ThinnedModel(backbone, scorer, token_dropout), torch.searchsorted(classes_C, task.labels), rows)
