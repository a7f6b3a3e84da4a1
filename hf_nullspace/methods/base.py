"""The hooks that make up a method."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hf_nullspace.methods.probe import Probe
from hf_nullspace.runtime.distributed import from_main
from hf_nullspace.subspace.projector import Projector

Memory = dict[str, Tensor]


@dataclass(frozen=True)
class NoSettings:
    pass


class Method:
    """A continual-learning method. As it stands, it protects nothing: it is plain fine-tuning.

    For each task the loop calls `before_task`; `loss` on every batch; `projectors` and `held_parameters` once, just
    before the first optimiser step; and `after_task`. All that a method carries between tasks is in `memory`.
    """

    Config: ClassVar[type] = NoSettings
    """A dataclass of the method's settings, which checks them in `__post_init__`."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.memory: Memory = {}
        self.num_tasks = 0
        """How many tasks have ended."""

    def before_task(self, model: nn.Module) -> None:
        """Find the layers to protect. The model may have changed since the last task."""

    def loss(self, batch: Any, loss_fn: Callable[[Any], Tensor]) -> Tensor:
        """The training loss, given the model's own."""
        return loss_fn(batch)

    def projectors(self, optimizer: torch.optim.Optimizer) -> list[Projector]:
        return []

    def held_parameters(self) -> list[nn.Parameter]:
        """Trainable parameters that this task must not move."""
        return []

    def after_task(self, probe: Probe) -> Memory:
        """Return the new memory, on the CPU. Leave the old one as it is, so that a failure changes nothing."""
        return self.memory

    def release(self) -> None:
        """Remove whatever `before_task` attached to the model."""

    def summary(self) -> dict[str, Any]:
        """Facts about the task that has just ended, as JSON values, for `results.json`."""
        return {}

    def end_task(self, probe: Probe) -> None:
        self.release()
        self.memory = from_main(self.after_task(probe))
        self.num_tasks += 1

    def state_dict(self) -> Memory:
        return {"num_tasks": torch.tensor(self.num_tasks), **self.memory}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.memory = {key: tensor.cpu() for key, tensor in state.items()}
        self.num_tasks = int(self.memory.pop("num_tasks"))
