"""The hooks that make up a rule."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from hf_nullspace.errors import require
from hf_nullspace.rules.layers import named_modules, require_same_layers
from hf_nullspace.rules.probe import Probe
from hf_nullspace.runtime.distributed import from_main
from hf_nullspace.settings import NoSettings
from hf_nullspace.subspace.projector import Projector

Memory = dict[str, Tensor]


class Place(NamedTuple):
    """Where a task stands among the others. A classifier weighs tasks by their classes; elsewhere each counts as 1."""

    number: int
    weight: float
    past_weight: float


class Progress(NamedTuple):
    """How far a task's training has come. A plain loop does not say, so there it stays at the start."""

    epoch: float = 0.0
    share: float = 0.0
    """Of the task's budget of steps."""
    rate: float = 1.0
    """The learning rate, as a share of the one that was set."""
    steps: int = 1
    """In an epoch."""


class Rule:
    """What a method does to an optimiser's steps. As it stands, it protects nothing: it is plain fine-tuning.

    For each task the loop calls `before_task`; `loss` on every batch; `before_step` on every optimiser step;
    `projectors` and `held_parameters` once, just before the first; and `after_task`. A trainer also calls `prepare`
    and `rate_factors` before it starts. All that a rule carries between tasks is in `memory`.
    """

    Config: ClassVar[type] = NoSettings
    """A dataclass of the rule's settings. Their annotations give their ranges."""
    changes_projectors: ClassVar[bool] = False
    """Ask for `projectors` again at every step."""
    needs_labels: ClassVar[bool] = True
    """If not, a classifier has it remember every task, trained or not, by a random direction of the embeddings."""
    name: str | None = None
    """The method's, if the rule was made by name."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.memory: Memory = {}
        self.num_tasks = 0
        """How many tasks have ended."""
        self.progress = Progress()
        self.given_place: Place | None = None

    @property
    def place(self) -> Place:
        return self.given_place or Place(self.num_tasks, 1, self.num_tasks)

    @property
    def has_plain_steps(self) -> bool:
        """True if every step takes the model's own gradient through the same projectors."""
        return type(self).loss is Rule.loss and type(self).before_step is Rule.before_step

    def before_task(self, model: nn.Module) -> None:
        """Find the layers to protect. The model may have changed since the last task."""

    def prepare(self, probe: Probe) -> None:
        """Look at the task before there is an optimiser, and add any trainable parts to the model."""

    def rate_factors(self) -> dict[Tensor, float]:
        """Parameters that train at a multiple of the learning rate."""
        return {}

    def loss(self, batch: Any, loss_fn: Callable[[Any], Tensor]) -> Tensor:
        """The training loss, given the model's own."""
        return loss_fn(batch)

    def before_step(self) -> None:
        """The gradients are complete and not yet projected."""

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

    def forget_class(self, class_id: int) -> None:
        """Drop any stored examples with this label. Later labels move down by one."""

    def end_task(self, probe: Probe) -> None:
        self.release()
        self.commit(self.after_task(probe))

    def commit(self, memory: Memory) -> None:
        self.memory = from_main(memory)
        self.num_tasks += 1

    def state_dict(self) -> Memory:
        return {"num_tasks": torch.tensor(self.num_tasks), **self.memory}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.memory = {key: tensor.cpu() for key, tensor in state.items()}
        self.num_tasks = int(self.memory.pop("num_tasks"))


class LayerRule(Rule):
    """A rule that protects the input side of any model's layers. Its config is a `LayerChoice`.

    A memory key is `LAYER/what`, or `/what` for something that belongs to no layer.
    """

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._momenta: dict[Any, float | None] = {}

    def before_task(self, model: nn.Module) -> None:
        require_same_layers((key.partition("/")[0] for key in self.memory), dict(named_modules(model)))
        self.layers = self.config.layers(model)
        mixed = any(hasattr(layer, "gated") for layer in self.layers.values())
        require(not mixed, "Of the projection methods, only DMNSP protects an adapter of several experts.")
        self.norm_parameters = self.config.norm_parameters(model)
        self.release()
        # Running statistics would drift to the new task's, whatever happens to the weights.
        self._momenta = {norm: norm.momentum for norm in self.config.batch_norms(model) if self.num_tasks}
        for norm in self._momenta:
            norm.momentum = 0.0

    def release(self) -> None:
        while self._momenta:
            norm, momentum = self._momenta.popitem()
            norm.momentum = momentum

    def protected_layers(self) -> list[str]:
        """The layers that have something to protect."""
        raise NotImplementedError

    def held_parameters(self) -> list[nn.Parameter]:
        """Biases and normalisation would shift the outputs for old inputs, so they train in the first task only."""
        biases = [self.layers[name].bias for name in self.protected_layers()]
        held = [*biases, *self.norm_parameters.values()]
        return [p for p in held if isinstance(p, nn.Parameter)] if self.num_tasks else []
