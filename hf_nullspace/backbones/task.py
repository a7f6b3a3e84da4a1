"""One task, as data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


def task_seed(seed: int, task: int) -> int:
    return int(np.random.SeedSequence([seed, task]).generate_state(1)[0] >> 1)


@dataclass(frozen=True)
class Task:
    index: int
    """The number of earlier tasks."""
    images: Any
    """`Images`, as the backbone has read them."""
    labels: Tensor
    """Each image's class id."""
    classes: list[str]
    """Old and new, by id."""
    prompts: list[str]
    num_old: int
    """The number of classes before this task."""
    task_sizes: list[int]
    """The number of classes in each task so far. This one may stand for several."""
    settings: Mapping[str, Any]
    replays: bool = False
    """Stored images of earlier tasks join the batches."""

    @property
    def backbone(self) -> Any:
        return self.images.backbone

    @property
    def seed(self) -> int:
        return task_seed(self.settings["seed"], self.index)

    @property
    def can_train(self) -> bool:
        """False if the settings ask for no steps, or there is one class in all."""
        return (self.settings["num_train_epochs"] > 0 or self.settings["max_steps"] > 0) and len(self.classes) > 1

    def generator(self) -> torch.Generator:
        """A new generator, whose seed depends only on the run's seed and the task's index."""
        return torch.Generator().manual_seed(self.seed)
