"""The hooks that make up a method."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from hf_nullspace.errors import require
from hf_nullspace.methods.layers import named_modules, require_same_layers
from hf_nullspace.methods.lesson import Outcome
from hf_nullspace.methods.probe import Probe
from hf_nullspace.models.experts import GatedUp
from hf_nullspace.models.head import Head
from hf_nullspace.runtime.distributed import from_main
from hf_nullspace.subspace.projector import Projector

logger = logging.getLogger(__name__)

Memory = dict[str, Tensor]


@dataclass(frozen=True)
class NoSettings:
    pass


class Progress(NamedTuple):
    """How far a task's training has come. A plain loop does not say, so there it stays at the start."""

    epoch: float = 0.0
    share: float = 0.0
    """Of the task's budget of steps."""
    rate: float = 1.0
    """The learning rate, as a share of the one that was set."""
    steps: int = 1
    """In an epoch."""


class Method:
    """A continual-learning method. As it stands, it protects nothing: it is plain fine-tuning.

    For each task the loop calls `before_task`; `loss` on every batch; `before_step` on every optimiser step;
    `projectors` and `held_parameters` once, just before the first; and `after_task`. A trainer also calls `prepare`
    and `rate_factors` before it starts. All that a method carries between tasks is in `memory`.
    A `ContinualClassifier` calls `learn`, which starts that loop and makes the head.
    """

    Config: ClassVar[type] = NoSettings
    """A dataclass of the method's settings, which checks them in `__post_init__`."""
    changes_projectors: ClassVar[bool] = False
    """Ask for `projectors` again at every step."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.memory: Memory = {}
        self.num_tasks = 0
        """How many tasks have ended."""
        self.progress = Progress()

    @property
    def has_plain_steps(self) -> bool:
        """True if every step takes the model's own gradient through the same projectors."""
        return type(self).loss is Method.loss and type(self).before_step is Method.before_step

    def before_task(self, model: nn.Module) -> None:
        """Find the layers to protect. The model may have changed since the last task."""

    def prepare(self, probe: Probe) -> None:
        """Look at the task before there is an optimiser, and add any trainable parts to the model."""

    def rate_factors(self) -> dict[Tensor, float]:
        """Parameters that train at a multiple of the learning rate."""
        return {}

    def rate_in(self, epoch: int, epochs: float) -> float:
        """A factor on a classifier's learning rate, for a published schedule that `TrainingArguments` cannot state."""
        return 1.0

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

    def learn(self, lesson: Any) -> Outcome:
        """A classifier's task: train on the task's own classes, and take the head that goes with the weights.

        Args:
            lesson: A `Lesson`, of the kind that goes with the backbones that the catalog gives the method.
        """
        if lesson.can_train:
            classes = lesson.labels.unique()
            if len(classes) == 1:
                logger.warning("A task of one class has no loss of its own, so it trains against all classes so far.")
                classes = torch.arange(lesson.num_classes)
            probe = lesson.train(torch.arange(len(lesson.labels)), classes)
            with lesson.timed():
                self.end_task(probe)
        return Outcome(lesson.head())

    @staticmethod
    def scores(z_BD: Tensor, head: Head, shared: Mapping[str, Tensor]) -> Tensor:
        """The logits for a pretrained backbone's raw embeddings, from the `Outcome` of the last task."""
        return head(nn.functional.normalize(z_BD, dim=1))

    def stored_images(self) -> int:
        """How many training images the memory holds, as pixels or as embeddings."""
        return 0

    def prompt_head(self, head: Head) -> Head:
        """The old classes' text head, given the classifier's head. It spares a frozen text tower their prompts."""
        return head

    def forget_class(self, class_id: int) -> None:
        """Drop what the memory holds of a class. Later ids move down by one."""

    def drop_rows(self, class_id: int, keys: Iterable[str]) -> None:
        """Take a class out of those tensors of the memory that have a row for each."""
        self.memory = self.memory | {
            key: torch.cat([self.memory[key][:class_id], self.memory[key][class_id + 1 :]]) for key in keys
        }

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


class LayerMethod(Method):
    """A method that protects the input side of any model's layers. Its config is a `LayerChoice`.

    A memory key is `LAYER/what`, or `/what` for something that belongs to no layer.
    """

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._momenta: dict[Any, float | None] = {}

    def before_task(self, model: nn.Module) -> None:
        require_same_layers((key.partition("/")[0] for key in self.memory), dict(named_modules(model)))
        self.layers = self.config.layers(model)
        mixed = any(isinstance(layer, GatedUp) for layer in self.layers.values())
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
