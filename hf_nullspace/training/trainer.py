"""`Trainer`, for one task under a method."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer
from transformers.trainer_utils import TrainOutput

from hf_nullspace.errors import require
from hf_nullspace.methods import create_training_method
from hf_nullspace.methods.base import Method, Progress
from hf_nullspace.methods.probe import Probe, count_examples
from hf_nullspace.models.task_scaling import is_scaling
from hf_nullspace.runtime.distributed import own_share, world_size
from hf_nullspace.training.steps import ProjectedSteps

_DIVERGED = "Training diverged: {} not finite. Lower the learning rate."


class NullSpaceTrainer(Trainer):
    """Trains one task with projected steps, then adds the task to the method's memory.

    It takes `Trainer`'s arguments, and any model that returns its mean loss. Make a new trainer for each task, which
    starts a new optimiser and schedule, and hand the method on:

        first = NullSpaceTrainer(model, args, train_dataset=task_1, method="gpcns")
        first.train()
        NullSpaceTrainer(model, args, train_dataset=task_2, method=first.method).train()

    Args:
        method: A method's name, or the `method` of the previous task's trainer.
        method_args: The settings of a method given by name.
    """

    loss_is_scaled_for_ga = False
    ends_task = True
    model: nn.Module

    def __init__(
        self,
        *args: Any,
        method: str | Method = "gpcns",
        method_args: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        require(isinstance(method, str) or not method_args, "method_args go with a method's name, not with an object.")
        self.method = create_training_method(method, method_args) if isinstance(method, str) else method
        self._steps: ProjectedSteps | None = None
        self._probing = False
        super().__init__(*args, **kwargs)
        require(
            not (self.is_deepspeed_enabled or self.is_fsdp_enabled),
            "Projection needs each weight whole in every process, so it does not run under DeepSpeed or FSDP.",
        )
        # Several GPUs take one process each. `DataParallel` would hide its replicas from the method's hooks.
        self.args._n_gpu = min(self.args.n_gpu, 1)
        self._train_batch_size = self.args.train_batch_size

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self.method.prepare(self.probe())
        try:
            output = super().train(*args, **kwargs)
        finally:
            if self._steps:
                self._steps.remove()
            self._steps = None
        weights = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        require(torch.nn.utils.get_total_norm(weights, math.inf).isfinite(), _DIVERGED.format("the weights are"))
        if self.ends_task:
            self.method.end_task(self.probe())
        return output

    def probe(self) -> Probe:
        return Probe(self.model, self._sample_batches, self._probe_loss)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        fresh = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if self._steps:
            self._steps.remove()
        self._steps = ProjectedSteps(self.model, optimizer, self.method, self._gradients_undisturbed())
        if fresh:
            _scale_rates(optimizer, self.method.rate_factors())
        return optimizer

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        return [name for name in super().get_decay_parameter_names(model) if not is_scaling(name)]

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """The micro-batches of one step, and their mean size."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        return batches, sum(map(count_examples, batches)) / max(len(batches), 1)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        self._tell_progress()
        # A method may watch the first step through hooks, which a compiled graph would skip.
        watched = self._steps and not self._steps.started and self.method.num_tasks
        with torch.compiler.set_stance("force_eager") if watched else nullcontext():
            return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        model_loss: Any = super().compute_loss
        if return_outputs or self._probing or not model.training:
            return model_loss(model, inputs, return_outputs)
        # Weighing a short micro-batch by its size makes accumulation equal to one large batch.
        weight = count_examples(inputs) / num_items_in_batch if num_items_in_batch else 1
        return self.method.loss(inputs, lambda batch: model_loss(model, batch)) * weight

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        require(math.isfinite(logs.get("loss", logs.get("train_loss", 0))), _DIVERGED.format("the loss is"))
        super().log(logs, *args, **kwargs)

    def _gradients_undisturbed(self) -> bool:
        return False  # a subclass or a callback of the user's may change them

    def _tell_progress(self) -> None:
        state, rate = self.state, self.args.learning_rate
        steps = math.ceil(state.max_steps / max(state.num_train_epochs, 1))
        now = self.optimizer.param_groups[0]["lr"] if self.optimizer else rate
        self.method.progress = Progress(
            state.epoch or 0, state.global_step / max(state.max_steps, 1), rate and now / rate, steps
        )

    def _sample_rows(self, count: int, samples: int | None) -> Tensor:
        return torch.randperm(count, generator=torch.Generator().manual_seed(self.args.seed))[:samples]

    def _sample_batches(self, samples: int | None) -> Iterable[Any]:
        """This process's share of a seeded sample of the training set, which is the same for any number of them."""
        loader = self.get_train_dataloader()
        dataset: Any = loader.dataset
        size = self.args.train_batch_size
        if isinstance(dataset, IterableDataset):
            wanted = takewhile(lambda pair: pair[0] * size * world_size() < (samples or math.inf), enumerate(loader))
            return (batch for _, batch in wanted)
        return self.batches_of(dataset, self._sample_rows(len(dataset), samples), loader.collate_fn)

    def batches_of(self, dataset: Any, rows: Tensor, collate: Any = None) -> Iterable[Any]:
        """This process's share of the rows, in batches."""
        sampler, collate = own_share(rows.tolist()), collate or self.data_collator
        return DataLoader(dataset, self.args.train_batch_size, sampler=sampler, collate_fn=collate)

    def _probe_loss(self, batch: Any) -> Tensor:
        """The model's own loss, with no part of the method's."""
        self._probing = True
        try:
            return self.compute_loss(self.model, self._prepare_inputs(batch))
        finally:
            self._probing = False


def _scale_rates(optimizer: torch.optim.Optimizer, factors: Mapping[Tensor, float]) -> None:
    """Move parameters that train at a multiple of the rate into groups of their own."""
    for group in list(optimizer.param_groups):
        for factor in sorted({factors.get(parameter, 1) for parameter in group["params"]} - {1}):
            moved = [parameter for parameter in group["params"] if factors.get(parameter) == factor]
            group["params"] = [parameter for parameter in group["params"] if factors.get(parameter) != factor]
            optimizer.add_param_group(group | {"params": moved, "lr": group["lr"] * factor})
