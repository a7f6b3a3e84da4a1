"""What every head offers.

Shapes: B or N images, C classes, D the size of what the head reads.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from hf_nullspace.backbones.base import Tensors, Update
from hf_nullspace.backbones.images import Images
from hf_nullspace.backbones.linear import Linear
from hf_nullspace.backbones.task import Task
from hf_nullspace.backbones.task_view import viewing
from hf_nullspace.heads.stage import Stage
from hf_nullspace.settings import NoSettings


class Trial(NamedTuple):
    """The true and the predicted class ids of some images."""

    labels: Tensor
    predictions: Tensor
    bursts: int | None = None
    """The number of groups of near-copies among them, if it is known."""


class Suspect(NamedTuple):
    """An image whose label looks wrong."""

    row: int
    looks_like: int
    probability: float


@dataclass(frozen=True)
class Outcome:
    """A head after a task. Its tensors are on the CPU."""

    linear: Linear
    """A row for each class."""
    shared: Tensors = field(default_factory=dict)
    """What scoring needs beside those, and which belongs to no one class."""
    memory: Tensors = field(default_factory=dict)
    """What the head needs only to go on learning. Each key starts with a slash."""
    held_out: Trial | None = None
    """How it does on images of the task that it was not fitted to."""
    suspects: list[Suspect] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)


class Head:
    """For a task, the loop trains each of `stages` in turn and then calls `fitted`, on an object of that task's own.

    Args:
        linear: None until there is a class.
        memory: A function, so that predicting need not fetch it.
    """

    Config: ClassVar[type] = NoSettings

    def __init__(self, config: Any, linear: Linear | None, shared: Tensors, memory: Callable[[], Tensors]) -> None:
        self.config, self.linear, self.shared, self._read_memory = config, linear, shared, memory

    @cached_property
    def memory(self) -> Tensors:
        return self._read_memory()

    def stages(self, task: Task) -> Iterator[Stage]:
        """What to train, in order. Each is trained before the next is asked for, unless the task cannot train."""
        return iter(())

    def fitted(self, task: Task, update: Update) -> Outcome:
        """The head for the weights as they are now. It may first scale the update down."""
        raise NotImplementedError

    def scores(self, z_BD: Tensor) -> Tensor:
        """The logits for the backbone's features, on their device."""
        assert self.linear
        return self.linear.to(z_BD.device)(nn.functional.normalize(z_BD, dim=1))

    def familiarity(self, z_BD: Tensor) -> Tensor | None:
        """From 0 to 1, how like the learned images these are. None if the head cannot tell."""
        return None

    def without_class(self, class_id: int) -> Tensors:
        """The memory, less what it holds of a class. Later ids move down by one."""
        return self.memory

    def removed(self, class_id: int) -> Outcome:
        """The head less a class. The other classes' logits stay as they are."""
        assert self.linear
        linear = Linear(**without_row(self.linear._asdict(), class_id, Linear._fields))
        return Outcome(linear, self.shared, self.without_class(class_id))

    def with_unseen(self, names: Linear, size: int) -> Self:
        """This head, followed by classes that it has not learned and scores by their names."""
        wider = copy(self)
        wider.linear = Linear.join([*([self.linear] if self.linear else []), names.widened(size)])
        return wider

    def scores_by_task(
        self, images: Images, rows: Tensor, owners_C: Tensor, tasks_B: Tensor | None, sizes: list[int] | None
    ) -> Tensor:
        """The logits, on the CPU, where the network differs by task: each task's classes take a pass.

        Args:
            owners_C: Each class's task.
            tasks_B: Each image's task, if it is known. Other tasks' classes get −∞.
            sizes: Normalise batches of these sizes by their own statistics, as the GPCNS paper tests.
        """
        logits_BC = torch.full((len(rows), len(owners_C)), -torch.inf)
        for task in (owners_C if tasks_B is None else tasks_B).unique().tolist():
            own = torch.arange(len(rows)) if tasks_B is None else torch.nonzero(tasks_B == task)[:, 0]
            with viewing(task, batch_statistics=sizes is not None):
                own_BC = self.scores(images.features(rows[own], sizes)).cpu()
            logits_BC[own] = own_BC.where(owners_C == task, logits_BC[own])
        return logits_BC


def without_row(memory: Tensors, class_id: int, keys: Iterable[str]) -> Tensors:
    """Take a class out of those tensors that have a row for each."""
    return memory | {key: torch.cat([memory[key][:class_id], memory[key][class_id + 1 :]]) for key in keys}
