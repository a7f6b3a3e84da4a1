"""Projection for people who bring their own training loop."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel, send_to_device
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hf_nullspace.errors import require
from hf_nullspace.rules import rule_for_own_loop
from hf_nullspace.rules.base import Memory, Rule
from hf_nullspace.rules.padding import masks_of, watch_masks
from hf_nullspace.rules.probe import Probe
from hf_nullspace.training.carried import Origin, carry, recall
from hf_nullspace.training.coverage import require_protectable, require_remembered
from hf_nullspace.training.keep import generated, own_loss, require_keepable
from hf_nullspace.training.steps import ProjectedSteps, innermost

_HANDLE = "_nullspace_protection"

Batches = Callable[[int | None], Iterable[Any]]


class Protection:
    """The handle that `protect` returns. `NullSpaceCallback`, and through it `NullSpaceTrainer`, hold one too."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, method: Rule, origin: Origin = True) -> None:
        self.method = method
        self._wrapped = model
        self._model = extract_model_from_parallel(model)
        self._hooks = ExitStack()
        recall(self._model, method, origin)
        require_protectable(self._model, method)
        self.attach(optimizer)

    def end_task(self, batches: Iterable[Any], loss_fn: Callable[[Any], Tensor]) -> None:
        """Add the task to the method's memory; later steps are projected. Every process must call it.

        Args:
            batches: The task's data to measure on. All of it is used, in place of the method's `samples` setting;
                about 128 random examples are enough.
            loss_fn: Runs the model on one batch and returns the mean loss.
        """
        batches = list(batches) if isinstance(batches, Iterator) else batches
        self.method.before_task(self._model)  # layers may have been added or frozen since
        self._remember(self.probe(lambda samples: batches, loss_fn))

    def attach(self, optimizer: Optimizer) -> None:
        """Move the projection to a new optimiser, such as a fresh one for the next task."""
        self.remove()
        slot = vars(innermost(optimizer))
        if _HANDLE in slot:  # two handles would project each step twice
            slot[_HANDLE].remove()
        self.steps = ProjectedSteps(self._model, optimizer, self.method, starting=self.require_protected)
        slot[_HANDLE] = self
        self._hooks.callback(slot.pop, _HANDLE)
        self._hooks.callback(self.steps.remove)
        self._hooks.callback(_refuse_other_optimizers(self.steps))
        self._hooks.enter_context(self.steps.optimizer.register_load_state_dict_post_hook(lambda _: self._carry()))
        if self.method.changes_projectors:  # it watches the training passes
            self._hooks.enter_context(watch_masks(self._model))
        self._carry()

    def remove(self) -> None:
        """Stop projecting."""
        self._hooks.close()

    def state_dict(self) -> dict[str, Tensor]:
        return self.method.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.method.load_state_dict(state)
        self.steps.begin_task()
        self._carry()

    def require_protected(self) -> list[nn.Parameter]:
        """Refuse a model in which something would train unprotected. Returns what must be held for that."""
        require_remembered(self._model, self.method)
        return require_protectable(self._model, self.method)

    def probe(self, batches: Batches, loss_fn: Callable[[Any], Tensor]) -> Probe:
        def loss(batch: Any) -> Tensor:
            with masks_of(batch):
                return loss_fn(batch)

        return Probe(self._model, batches, loss)

    def keep(self, batches: Batches | str, loss_fn: Callable[[Any], Tensor], size: int = 8) -> None:
        """Remember these batches, or the model's own samples, as one more task."""
        if isinstance(batches, str):
            with self._measuring(), self.probe(lambda samples: [], loss_fn).measuring(training=False):
                own = generated(self._model, size)
        probe = self.probe((lambda samples: own) if isinstance(batches, str) else batches, loss_fn)
        require(not self.method.changes_projectors, "This method learns what to protect only by training, not by keep.")
        self._remember(probe)

    def try_out(self, probe: Probe) -> None:
        """If the task cannot be measured, that should be known before it is trained."""
        with self._measuring(), probe.measuring(training=False), torch.no_grad():
            for batch in probe.batches(1):
                probe.loss_fn(batch)

    def measured(self, probe: Probe) -> Memory:
        """The memory that the task would leave if it ended now."""
        with self._measuring():
            return self.method.after_task(probe)

    def commit(self, memory: Memory) -> None:
        self.method.commit(memory)
        self._carry()

    def _remember(self, probe: Probe) -> None:
        try:
            with self._measuring():
                self.method.end_task(probe)
        finally:
            self.steps.begin_task()
        self._carry()

    def _carry(self) -> None:
        carry(self._model, self.method)

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        """Training goes on with the random numbers that it would have had."""
        devices = {p.device for p in self._model.parameters() if p.is_cuda}
        with getattr(self._wrapped, "no_sync", nullcontext)(), torch.random.fork_rng(devices), watch_masks(self._model):
            yield


def _refuse_other_optimizers(steps: ProjectedSteps) -> Callable[[], object]:
    """A fresh optimiser for the next task would step unprojected, and forget without a sign. Returns the off switch."""
    alive = weakref.ref(steps)

    def check(optimizer: Optimizer, *_: Any) -> None:
        own = alive()
        if own and own.method.num_tasks and _HANDLE not in vars(innermost(optimizer)):
            attached, stepping = ({p for g in o.param_groups for p in g["params"]} for o in (own.optimizer, optimizer))
            require(
                attached.isdisjoint(stepping),
                "This optimiser would change protected weights with no projection. Call the handle's "
                "attach(optimizer) before its first step, or remove() to stop protecting.",
            )

    return weakref.finalize(steps, register_optimizer_step_pre_hook(check).remove)


def protect(
    model: nn.Module,
    optimizer: Optimizer,
    method: str | Rule = "gpcns",
    *,
    keep: Any = None,
    memory: Origin = True,
    **method_args: Any,
) -> Protection:
    """Keep an optimiser's steps out of the directions that earlier tasks need.

    Call it before or after `accelerator.prepare`, train as usual, and call the handle's `end_task` after each task.
    The method's memory becomes part of the optimiser's state, so `accelerator.save_state` and `load_state` keep it.

    Args:
        model: Any model. Its trainable linear and convolution layers are protected.
        method: A name from `hf-nullspace list methods`, or the `method` of another handle or trainer.
        keep: What the model should go on doing: batches of its keyword arguments, or "generated" for a causal language
            model's own samples.
        memory: As for `NullSpaceCallback`.
        method_args: The method's settings.
    """
    require_keepable(keep)
    handle = Protection(model, optimizer, rule_for_own_loop(method, method_args), memory)
    if keep is not None:
        bare, batches = extract_model_from_parallel(model), list(keep)
        device, needs_labels = next(bare.parameters()).device, handle.method.needs_labels
        handle.keep(
            keep if isinstance(keep, str) else lambda samples: batches,
            lambda batch: own_loss(bare, send_to_device(batch, device), needs_labels),
        )
    return handle
