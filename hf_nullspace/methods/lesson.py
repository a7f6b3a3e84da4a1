"""What a method may do with one task of a `ContinualClassifier`, and what it hands back."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from hf_nullspace.methods.probe import Probe
from hf_nullspace.models.head import Head


class Lesson(Protocol):
    """A task's images, and the model that is to learn them. Every process must make the same calls."""

    model: nn.Module
    labels: Tensor
    """Each image's class id."""
    index: int
    """The number of the classifier's earlier tasks."""
    num_classes: int
    """Old and new."""
    can_train: bool
    """False if the settings ask for no steps, or there is one class in all."""

    def generator(self) -> torch.Generator:
        """A new generator, whose seed depends only on the run's seed and the task's index."""
        ...

    def head(self) -> Head:
        """All classes' head under the current weights, on the CPU: their prompts, or a conv net's own heads."""
        ...

    def timed(self) -> AbstractContextManager[None]:
        """Count a block as the method's own work in the task's seconds."""
        ...


class NetworkLesson(Lesson, Protocol):
    """A lesson in which the adapters or the conv net train."""

    def train(self, rows: Tensor, classes: Tensor) -> Probe:
        """Train on these images with cross-entropy over `classes` (sorted ids)."""
        ...


class PretrainedLesson(NetworkLesson, Protocol):
    """Such a lesson on a pretrained backbone."""

    embedding_size: int

    def embed(self, rows: Tensor) -> Tensor:
        """These images' unit features, on the CPU: their embeddings, and then any that `head_depth` adds."""
        ...

    def text_head(self) -> Head | None:
        """`head`, or None without a text tower."""
        ...

    def train(self, rows: Tensor, classes: Tensor, head: Head | None = None) -> Probe:
        """The classes are scored by `head` if there is one, and otherwise by their prompts."""
        ...

    def keep(self, share: float) -> None:
        """Set the weights to those before the task, plus this share of what training changed."""
        ...


class FrozenLesson(Lesson, Protocol):
    """A lesson in which only a model of the method's own trains, on embeddings. All its classes are new."""

    def image_features(self, flipped: bool = False) -> Tensor:
        """The raw embedding of each image, or of its mirror image, on the CPU."""
        ...

    def text_features(self, templates: list[str]) -> Tensor:
        """The raw embedding of each new class in each template, on the CPU."""
        ...

    def logit_scale(self) -> float: ...

    def seed(self) -> None:
        """Seed torch's global generator for this task, before new modules draw their weights."""
        ...

    def fit(self, model: nn.Module, features: Tensor, labels: Tensor, rate: float = 1, **settings: Any) -> None:
        """Train a model that maps `features` and `labels` to a `loss`, and leave it on the CPU.

        Args:
            rate: A factor on the learning rate.
            settings: Training settings for this stage alone.
        """
        ...


class Trial(NamedTuple):
    """The true and the predicted class ids of some images."""

    labels: Tensor
    predictions: Tensor


@dataclass(frozen=True)
class Outcome:
    head: Head
    held_out: Trial | None = None
    """How the head does on images of the task that it was not fitted to."""
    old_accuracy: tuple[float, float] | None = None
    """An estimate of the accuracy on old classes before and after the task, in per cent."""
    shared: dict[str, Tensor] = field(default_factory=dict)
    """What `Method.scores` needs beside the head, and which belongs to no one class."""
