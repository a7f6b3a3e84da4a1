"""Protection for any `Trainer`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType, send_to_device
from torch import Tensor
from transformers import TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from hf_nullspace.errors import require
from hf_nullspace.registry import DEFAULT_METHOD
from hf_nullspace.rules import rule_for_own_loop
from hf_nullspace.rules.base import Memory, Rule
from hf_nullspace.training import carried
from hf_nullspace.training.keep import kept_batches, own_loss, require_keepable, sampled_batches
from hf_nullspace.training.protect import Protection
from hf_nullspace.training.steps import brings_memory, progress_of


class NullSpaceCallback(TrainerCallback):
    """Makes each `train()` one task: its steps spare what the model has learned, and then it is remembered too.

        trainer.add_callback(NullSpaceCallback(keep="generated"))

    The memory stays with the model, is saved with it, and is found again when it is loaded.

    Args:
        method: A method's name, or the `method` of another callback, trainer or handle.
        keep: What the model should go on doing, beyond the tasks that it remembers: a dataset of text or of rows like
            the training set's, or "generated" for a causal language model's own samples.
        memory: The folder or Hub id of a memory that the model cannot find by itself, or False to start without one.
        method_args: The method's settings.
    """

    def __init__(
        self,
        method: str | Rule = DEFAULT_METHOD,
        keep: Any = None,
        *,
        memory: carried.Origin = True,
        **method_args: Any,
    ) -> None:
        require_keepable(keep)
        self.method, self._keep, self._origin = rule_for_own_loop(method, method_args), keep, memory
        self.protection: Protection | None = None
        self.loss_fn: Callable[[Any], Tensor] | None = None
        """Set by `NullSpaceTrainer`, which also calls those of a rule's hooks that no callback can."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any) -> None:
        sharded = AcceleratorState().distributed_type in (DistributedType.DEEPSPEED, DistributedType.FSDP)
        require(
            not sharded, "Projection needs each weight whole in every process, so DeepSpeed and FSDP cannot be used."
        )
        self.close()
        model, loader, rule = parts["model"], parts["train_dataloader"], self.method
        kept = partial(kept_batches, args, loader, self._keep, parts["processing_class"])

        def loss(batch: Any) -> Tensor:
            return own_loss(model, send_to_device(batch, args.device), rule.needs_labels)

        # A checkpoint's optimiser brings the memory as it was within the task, with `keep` in it.
        resumed = brings_memory(parts["optimizer"])
        self.protection = protection = Protection(model, parts["optimizer"], rule, not resumed and self._origin)
        self._task = protection.probe(partial(sampled_batches, args, loader), self.loss_fn or loss)
        self._measured: tuple[int, Memory] | None = None
        try:
            if not self.loss_fn:
                only_steps = (type(rule).loss, type(rule).prepare) == (Rule.loss, Rule.prepare)
                require(
                    only_steps and set(rule.rate_factors().values()) <= {1},
                    "This method changes the loss, the model or the rates, which takes NullSpaceTrainer.",
                )
                protection.try_out(self._task)
            if self._keep is not None and not resumed:
                protection.keep(
                    self._keep if isinstance(self._keep, str) else kept, loss, args.per_device_train_batch_size
                )
            protection.require_protected()
        except BaseException:
            self.close()
            raise
        self._keep, self._origin = None, True

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any) -> None:
        self.method.progress = progress_of(state, args.learning_rate, parts["optimizer"])

    def on_save(self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any) -> None:
        """A checkpoint that is loaded as a model has learned this task too, so its file must remember that."""
        folder = Path(args.output_dir or "", f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        if (memory := self._memory_at(state.global_step)) and folder.is_dir():
            ended = memory | {"num_tasks": self.method.state_dict()["num_tasks"] + 1}
            carried.write(parts["model"], folder, carried.Carried.of(self.method, ended))

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any) -> None:
        assert self.protection
        if args.load_best_model_at_end:
            self._measured = None
        try:
            if not state.is_hyper_param_search:  # each trial starts from the same model
                self.protection.commit(self._memory_at(state.global_step))
        finally:
            self.close()
        if not self.loss_fn and not hasattr(parts["model"], "save_pretrained"):  # `save_model` tells no callback
            carried.write(parts["model"], args.output_dir or "")

    def close(self) -> None:
        if self.protection:
            self.protection.remove()
        self.protection = None

    def _memory_at(self, step: int) -> Memory:
        """As if the task ended here. The last checkpoint and the task's end share one measurement."""
        assert self.protection
        if not self._measured or self._measured[0] != step:
            self._measured = step, self.protection.measured(self._task)
        return self._measured[1]
