"""The optimiser hook behind both `NullSpaceTrainer` and `protect`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import TrainerState

from hf_nullspace.backbones.conv.layers import EarlyProjectedLinear
from hf_nullspace.errors import require
from hf_nullspace.rules.base import Progress, Rule
from hf_nullspace.rules.layers import named_modules
from hf_nullspace.rules.views import is_transposed
from hf_nullspace.runtime.precision import exact_products
from hf_nullspace.subspace.projector import Projector, project

_STATE_KEY = "hf_nullspace"


class ProjectedSteps:
    """Applies a method's projectors around each real step of an optimiser.

    The hooks sit on the innermost optimiser, so they fire once per step: after gradients are accumulated, averaged
    across processes and clipped. Projection is linear, so it does not matter whether a loss scale is still on them.

    The method's state travels in the optimiser's `state_dict`, and so in every checkpoint that has the optimiser.

    Args:
        undisturbed: Nothing touches the gradients before the step, and only its rate changes in the optimiser. Then
            cheaper forms give the same result: plain SGD's update is its gradient, and some layers can project their
            gradient as they form it.
        starting: Called before a task's first step. It returns parameters to hold, beyond the method's own.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        method: Rule,
        undisturbed: bool = False,
        starting: Callable[[], list[nn.Parameter]] = list,
    ) -> None:
        self.model, self.method, self._undisturbed, self._starting = model, method, undisturbed, starting
        self._early: list[EarlyProjectedLinear] = []
        optimizer = innermost(optimizer)
        require(
            not isinstance(optimizer, torch.optim.LBFGS),
            "LBFGS computes gradients and moves the weights many times within one step, so it cannot be projected.",
        )
        self.optimizer = optimizer
        self._load(optimizer, {"param_groups": optimizer.param_groups})
        self.begin_task()
        self._hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
            optimizer.register_state_dict_post_hook(self._save),
            optimizer.register_load_state_dict_pre_hook(self._load),
        ]

    def begin_task(self) -> None:
        self.method.before_task(self.model)
        self.started = False
        """Whether the task has had its first step. Until then the method may be watching the forward pass."""
        self._on_gradient: list[Projector] = []
        self._on_update: list[Projector] = []
        self._held: list[nn.Parameter] = []
        self._before: dict[Tensor, Tensor] = {}

    def remove(self) -> None:
        self.method.release()
        for layer in self._early:
            layer.operator = None
        for hook in self._hooks:
            hook.remove()

    def _start(self, optimizer: Optimizer) -> None:
        if not self.started:
            self._also_held = self._starting()
            self._transposed = {layer.weight for _, layer in named_modules(self.model) if is_transposed(layer)}
        projectors = [p.transposed() if p.weight in self._transposed else p for p in self.method.projectors(optimizer)]
        placed = {
            operator: operator.to(weight.device, _working_dtype(weight))
            for operator, weight in {projector.operator: projector.weight for projector in projectors}.items()
        }
        projectors = [replace(projector, operator=placed[projector.operator]) for projector in projectors]
        once_each = len({projector.weight for projector in projectors}) == len(projectors)
        if self._undisturbed and once_each and _is_plain_sgd(optimizer):
            projectors = [replace(projector, moment="gradient") for projector in projectors]
        self._on_gradient = [projector for projector in projectors if projector.moment == "gradient"]
        self._on_update = [projector for projector in projectors if projector.moment == "update"]
        self._held = [*self.method.held_parameters(), *self._also_held]
        self.started = True

    def _hand_to_layers(self) -> None:
        layers = {layer.weight: layer for layer in self.model.modules() if isinstance(layer, EarlyProjectedLinear)}
        for projector in list(self._on_gradient):
            if (layer := layers.get(projector.weight)) and (projector.side, projector.scale) == ("input", 1):
                layer.operator = projector.operator
                self._early.append(layer)
                self._on_gradient.remove(projector)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A closure computes the gradients inside the step, which would be too late. Run it now instead.
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            args, kwargs = args[:1], {**kwargs, "closure": lambda: loss}

        with torch.no_grad():
            if type(self.method).before_step is not Rule.before_step:
                _unscale(optimizer)
            self.method.before_step()
            first = not self.started
            if first or self.method.changes_projectors:
                self._start(optimizer)
            # Optimisers skip a parameter with no gradient, momentum and weight decay included. Switching
            # `requires_grad` off instead would leave DDP waiting for it.
            for parameter in self._held:
                parameter.grad = None
            if grads := {p.weight: p.weight.grad for p in self._on_gradient if p.weight.grad is not None}:
                torch._foreach_copy_(list(grads.values()), _project(self._on_gradient, grads))
            self._before = {projector.weight: projector.weight.clone() for projector in self._on_update}
            if first and self._undisturbed and self.method.has_plain_steps:
                self._hand_to_layers()
        return args, kwargs

    @torch.no_grad()
    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._before:
            weights, before, self._before = list(self._before), list(self._before.values()), {}
            updates = _project(self._on_update, dict(zip(weights, torch._foreach_sub(weights, before), strict=True)))
            torch._foreach_copy_(weights, torch._foreach_add(before, updates))

    def _save(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """A group keeps keys that it does not know, so the state also survives a load that comes before these hooks."""
        state["param_groups"][0][_STATE_KEY] = self.method.state_dict()

    def _load(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        first, *others = state["param_groups"]
        if saved := first.get(_STATE_KEY, state.get(_STATE_KEY)):
            state["param_groups"] = [{key: value for key, value in first.items() if key != _STATE_KEY}, *others]
            optimizer.param_groups[0].pop(_STATE_KEY, None)
            self.method.load_state_dict(saved)
            self.begin_task()


def innermost(optimizer: Any) -> Optimizer:
    """accelerate's wrapper takes no hooks."""
    return innermost(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def brings_memory(optimizer: Optimizer) -> bool:
    """True if it was loaded from a checkpoint, whose memory the next `ProjectedSteps` on it will take."""
    return _STATE_KEY in optimizer.param_groups[0]


def progress_of(state: TrainerState, rate: float, optimizer: Optimizer | None) -> Progress:
    steps = math.ceil(state.max_steps / max(state.num_train_epochs, 1))
    now = optimizer.param_groups[0]["lr"] if optimizer else rate
    return Progress(state.epoch or 0, state.global_step / max(state.max_steps, 1), rate and now / rate, steps)


def _project(projectors: list[Projector], changes: dict[Tensor, Tensor]) -> list[Tensor]:
    """Each weight's change, after its projectors. It may have one on each side."""
    changes = {weight: change.to(_working_dtype(change)) for weight, change in changes.items()}
    with exact_products(projectors[0].weight.device):
        for side in ("input", "output"):
            chosen = [projector for projector in projectors if projector.side == side and projector.weight in changes]
            weights = [projector.weight for projector in chosen]
            changes.update(zip(weights, project(chosen, [changes[weight] for weight in weights]), strict=True))
    return list(changes.values())


def _unscale(optimizer: Any) -> None:
    """A `GradScaler` leaves it to a fused optimiser to divide by the loss scale, which is too late to add a penalty."""
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        for grad in (p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None):
            grad.div_(scale.to(grad.device))
        optimizer.grad_scale = None


def _is_plain_sgd(optimizer: Optimizer) -> bool:
    groups = optimizer.param_groups
    return type(optimizer) is torch.optim.SGD and not any(
        group["momentum"] or group["weight_decay"] for group in groups
    )


def _working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
