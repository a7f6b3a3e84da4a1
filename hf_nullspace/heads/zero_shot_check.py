"""Refusing a task that a head of the method's own has failed to learn."""

import torch
from torch import Tensor

from hf_nullspace.backbones.task import Task
from hf_nullspace.errors import require


def require_no_collapse(task: Task, logits_NC: Tensor) -> None:
    """The published schedules count epochs, which on a few images are too few steps to undo a random start.

    Args:
        logits_NC: The trained head's, for all of the task's images.
    """
    backbone, z_ND = task.backbone, torch.nn.functional.normalize(task.images.features().cpu(), dim=1)
    with torch.no_grad():
        names = backbone.text.linear(task.images.text_features(task.prompts).to(backbone.device)).to("cpu")
    trained, untrained = (float((part.argmax(1) == task.labels).float().mean()) for part in (logits_NC, names(z_ND)))
    require(
        untrained < 0.8 or trained >= untrained / 2,
        f"This task of {len(z_ND)} images is too small for the method: it would get {trained:.0%} of them right, where "
        f"their names alone get {untrained:.0%}. Give it more images, classes or epochs, or use the default method.",
    )
