"""Baselines that store old images: ER with a reservoir, and A-GEM (both Chaudhry et al., 2019).

docs/methods/replay.md lists the departures.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch
from annotated_types import Ge
from torch import Tensor

from hf_nullspace.data.stored import IMAGES, LABELS, count_stored, without_label
from hf_nullspace.rules.base import Memory, Rule
from hf_nullspace.rules.probe import Probe
from hf_nullspace.runtime.distributed import gathered, mean

Batch = dict[str, Tensor]

_SEEN = "/seen"


def joined(*batches: Batch) -> Batch:
    return {key: torch.cat([batch[key].to(first) for batch in batches]) for key, first in batches[0].items()}


class Replay(Rule):
    """Keeps images as the network sees them. Float16 is finer than their grey levels."""

    def stored_images(self) -> int:
        return count_stored(self.memory)

    def forget_class(self, class_id: int) -> None:
        self.memory = without_label(self.memory, class_id)

    def prepare(self, probe: Probe) -> None:
        self.probe = probe
        self.parameters: list[Tensor] = [parameter for parameter in probe.model.parameters() if parameter.requires_grad]
        for key in self.memory.keys() & {IMAGES, LABELS}:  # copied, since a task that fails must change nothing
            self.memory[key] = self.memory[key].to(self.parameters[0].device, copy=True)

    def draw(self, count: int) -> Batch:
        rows = torch.randperm(self.stored_images())[:count]
        return {"pixel_values": self.memory[IMAGES][rows].float(), "labels": self.memory[LABELS][rows]}

    def append(self, batch: Batch) -> Memory:
        new = {IMAGES: batch["pixel_values"].half().contiguous(), LABELS: batch["labels"]}
        old = {key: self.memory.get(key, tensor[:0]) for key, tensor in new.items()}
        return {key: torch.cat([old[key], tensor.to(old[key].device)]) for key, tensor in new.items()}

    def after_task(self, probe: Probe) -> Memory:
        return {key: tensor.cpu() for key, tensor in self.memory.items()}


@dataclass(frozen=True)
class ReservoirConfig:
    capacity: Annotated[int, Ge(2)] = 2000
    """The number of images that are stored, over all tasks."""


class ERRes(Replay):
    """The mean loss over the batch and as many stored images, each through its own task's head."""

    Config: ClassVar[type] = ReservoirConfig

    def loss(self, batch: Batch, loss_fn: Callable[[Any], Tensor]) -> Tensor:
        return loss_fn(self.with_replay(batch))

    def with_replay(self, batch: Batch) -> Batch:
        """The batch joined with as many stored images. In the first epoch its own are then offered to the reservoir."""
        both = joined(batch, self.draw(len(batch["labels"]))) if self.stored_images() else batch
        if self.progress.epoch < 1:
            self.offer(batch)
        return both

    def offer(self, batch: Batch) -> None:
        """The i-th image fills a free slot, or else takes a random one with probability capacity / i."""
        count, seen = len(batch["labels"]), int(self.memory.get(_SEEN, 0))
        free = min(self.config.capacity - self.stored_images(), count)
        if free:
            self.memory |= self.append({key: tensor[:free] for key, tensor in batch.items()})
        slots = (torch.rand(count, dtype=torch.float64) * (seen + 1 + torch.arange(count))).long().tolist()
        for row, slot in list(enumerate(slots))[free:]:
            if slot < self.config.capacity:
                self.memory[IMAGES][slot], self.memory[LABELS][slot] = batch["pixel_values"][row], batch["labels"][row]
        self.memory[_SEEN] = torch.tensor(seen + count)


@dataclass(frozen=True)
class AGEMConfig:
    per_task: Annotated[int, Ge(2)] = 200
    """The number of images that are stored of each task."""
    reference_samples: Annotated[int, Ge(2)] = 256
    """The number of stored images behind each step's reference gradient."""


def remove_conflict(grads: list[Tensor], reference: list[Tensor]) -> None:
    """In place, with each list as one vector: g ← g − min(0, g · r) / (r · r) · r."""

    def dot(left: list[Tensor]) -> Tensor:
        return torch.stack([a.flatten() @ b.flatten() for a, b in zip(left, reference, strict=True)]).sum()

    factor = dot(grads).clamp(max=0) / dot(reference).clamp(min=torch.finfo(torch.float32).tiny)
    for grad, part in zip(grads, reference, strict=True):
        grad.addcmul_(part, factor, value=-1)


class AGEM(Replay):
    """Takes out of the gradient the part that would raise the loss on the stored images."""

    Config = AGEMConfig
    config: AGEMConfig

    def before_step(self) -> None:
        if self.stored_images() >= 2:
            with torch.enable_grad():
                loss = self.probe.loss_fn(self.draw(self.config.reference_samples))
            reference = [mean(grad) for grad in torch.autograd.grad(loss, self.parameters)]
            remove_conflict([p.grad for p in self.parameters if p.grad is not None], reference)

    def after_task(self, probe: Probe) -> Memory:
        own = [{key: tensor.cpu() for key, tensor in batch.items()} for batch in probe.batches(self.config.per_task)]
        return {key: tensor.cpu() for key, tensor in self.append(joined(*gathered(own))).items()}
