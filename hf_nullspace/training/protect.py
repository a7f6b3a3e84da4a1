"""Projection for people who bring their own training loop."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hf_nullspace.errors import require
from hf_nullspace.rules import rule_for_own_loop
from hf_nullspace.rules.base import Rule
from hf_nullspace.rules.probe import Probe
from hf_nullspace.training.steps import ProjectedSteps


class Protection:
    """The handle that `protect` returns."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, method: Rule) -> None:
        self.method = method
        self._wrapped = model
        self._model = extract_model_from_parallel(model)
        self._steps = ProjectedSteps(self._model, optimizer, method)
        self._watch = _refuse_other_optimizers(self._steps)

    def end_task(self, batches: Iterable[Any], loss_fn: Callable[[Any], Tensor]) -> None:
        """Add the task to the method's memory; later steps are projected. Every process must call it.

        Args:
            batches: The task's data to measure on. All of it is used, in place of the method's `samples` setting;
                about 128 random examples are enough.
            loss_fn: Runs the model on one batch and returns the mean loss.
        """
        batches = list(batches) if isinstance(batches, Iterator) else batches
        self.method.before_task(self._model)  # layers may have been added or frozen since
        try:
            with getattr(self._wrapped, "no_sync", nullcontext)():
                self.method.end_task(Probe(self._model, lambda samples: batches, loss_fn))
        finally:
            self._steps.begin_task()

    def attach(self, optimizer: Optimizer) -> None:
        """Move the projection to a new optimiser, such as a fresh one for the next task."""
        self.remove()
        self._steps = ProjectedSteps(self._model, optimizer, self.method)
        self._watch = _refuse_other_optimizers(self._steps)

    def remove(self) -> None:
        """Stop projecting."""
        self._watch()
        self._steps.remove()

    def state_dict(self) -> dict[str, Tensor]:
        return self.method.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.method.load_state_dict(state)
        self._steps.begin_task()


def _refuse_other_optimizers(steps: ProjectedSteps) -> Callable[[], object]:
    """A fresh optimiser for the next task would step unprojected, and forget without a sign. Returns the off switch."""
    alive = weakref.ref(steps)

    def check(optimizer: Optimizer, *_: Any) -> None:
        own = alive()
        if own and optimizer is not own.optimizer and own.method.num_tasks and not hasattr(optimizer, "optimizer"):
            attached, stepping = ({p for g in o.param_groups for p in g["params"]} for o in (own.optimizer, optimizer))
            require(
                attached.isdisjoint(stepping),
                "This optimiser would change protected weights with no projection. Call the handle's "
                "attach(optimizer) before its first step, or remove() to stop protecting.",
            )

    return weakref.finalize(steps, register_optimizer_step_pre_hook(check).remove)


def protect(model: nn.Module, optimizer: Optimizer, method: str | Rule = "gpcns", **method_args: Any) -> Protection:
    """Keep an optimiser's steps out of the directions that earlier tasks need.

    Call it before or after `accelerator.prepare`, train as usual, and call the handle's `end_task` after each task.
    The method's memory becomes part of the optimiser's state, so `accelerator.save_state` and `load_state` keep it.

    Args:
        model: Any model. Its trainable linear and convolution layers are protected.
        method: A name from `hf-nullspace list methods`, or the `method` of another handle or trainer.
        method_args: The method's settings.
    """
    return Protection(model, optimizer, rule_for_own_loop(method, method_args))
