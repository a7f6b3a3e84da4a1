"""`Trainer`, for one task under a method."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_utils import TrainOutput

from hf_nullspace.backbones.task_scaling import is_scaling
from hf_nullspace.data.cache import whole_batches
from hf_nullspace.errors import require
from hf_nullspace.heads.stage import Stage
from hf_nullspace.rules import rule_for_own_loop
from hf_nullspace.rules.base import Rule
from hf_nullspace.rules.probe import Probe, count_examples
from hf_nullspace.runtime.distributed import own_share, world_size
from hf_nullspace.runtime.graphs import CapturedStep
from hf_nullspace.training.batches import WholeEpochs
from hf_nullspace.training.callback import NullSpaceCallback
from hf_nullspace.training.carried import Origin, recall, write
from hf_nullspace.training.keep import sampled_batches
from hf_nullspace.training.steps import ProjectedSteps, progress_of

# Where batches are whole, a sample up to this size is measured as one, as in the GPCNS paper.
_MAX_PROBE_BATCH = 512
_DIVERGED = "Training diverged: {} not finite. Lower the learning rate."


class NullSpaceTrainer(Trainer):
    """Trains one task with projected steps, then adds the task to the method's memory.

    It takes `Trainer`'s arguments, and any model that returns its mean loss. Make a new trainer for each task, which
    starts a new optimiser and schedule. The memory stays with the model:

        NullSpaceTrainer(model, args, train_dataset=task_1, method="gpcns").train()
        NullSpaceTrainer(model, args, train_dataset=task_2, method="gpcns").train()

    Args:
        method: A method's name, or the `method` of the previous task's trainer.
        method_args: The settings of a method given by name.
        keep, memory: As for `NullSpaceCallback`.
        stage: Set by `ContinualClassifier`, whose loop ends the task itself, once it has settled on the weights.
    """

    loss_is_scaled_for_ga = False
    model: nn.Module
    train_dataset: Any

    def __init__(
        self,
        *args: Any,
        method: str | Rule = "gpcns",
        method_args: Mapping[str, Any] | None = None,
        keep: Any = None,
        memory: Origin = True,
        stage: Stage | None = None,
        **kwargs: Any,
    ) -> None:
        self.method, self._stage = rule_for_own_loop(method, method_args), stage
        self._whole_batches = bool(stage and stage.whole_batches)
        self._steps: ProjectedSteps | None = None
        self._probing = False
        super().__init__(*args, **kwargs)
        require(
            not (self.is_deepspeed_enabled or self.is_fsdp_enabled),
            "Projection needs each weight whole in every process, so it does not run under DeepSpeed or FSDP.",
        )
        # Several GPUs take one process each. `DataParallel` would hide its replicas from the method's hooks.
        self.args._n_gpu = min(self.args.n_gpu, 1)
        self.model_accepts_loss_kwargs = False  # how older releases of transformers say `loss_is_scaled_for_ga`
        self._train_batch_size = self.args.train_batch_size
        self._callback = None if stage else NullSpaceCallback(self.method, keep, memory=memory)
        if self._callback:
            recall(self.model, self.method, memory)
            self._callback.loss_fn = self._probe_loss
            self.add_callback(self._callback)
        self._captured = CapturedStep(self._whole_step) if self.can_capture() else None

    def can_capture(self) -> bool:
        """True for a conv net on one GPU, whose steps are all alike and leave no state but the weights."""
        args, alone = self.args, self.args.device.type == "cuda" and world_size() == 1
        plain_sgd = args.optim == "sgd" and not (args.optim_args or args.max_grad_norm or args.fp16)
        steady = args.lr_scheduler_type == "constant" and args.gradient_accumulation_steps == 1
        return self._whole_batches and alone and plain_sgd and steady and self.method.has_plain_steps

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self.method.prepare(self.probe())
        try:
            return super().train(*args, **kwargs)
        finally:
            if self._callback:
                self._callback.close()
            if self._steps:
                self._steps.remove()
            self._steps = None

    def probe(self) -> Probe:
        logits = (lambda batch: self.model(**self._prepare_inputs(batch))["logits"]) if self._stage else None
        return Probe(self.model, self._sample_batches, self._probe_loss, logits)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        fresh = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if self._steps:
            self._steps.remove()
        if self._stage:
            self._steps = ProjectedSteps(self.model, optimizer, self.method, undisturbed=not self.args.max_grad_norm)
        else:
            self.method.before_task(self.model)
        if fresh:
            _scale_rates(optimizer, self.method.rate_factors())
        return optimizer

    def create_scheduler(self, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        """In a stage, warm-up step i of W uses (i + 1) / W of the rate. The stock i / W would waste the first step."""
        scheduler, stage = super().create_scheduler(num_training_steps, *args, **kwargs), self._stage
        if stage and isinstance(scheduler, LambdaLR):
            warmup, epochs = self.args.get_warmup_steps(num_training_steps), self.args.num_train_epochs or 1
            length = math.ceil(num_training_steps / epochs)

            def rate(stock: Callable[[int], float], step: int) -> float:
                return stock(step + 1 if step < warmup else step) * stage.rate_in(step // length, epochs)

            self.lr_scheduler = LambdaLR(scheduler.optimizer, [partial(rate, stock) for stock in scheduler.lr_lambdas])
        return self.lr_scheduler

    def get_train_dataloader(self) -> DataLoader[Any]:
        if not self._whole_batches:
            return super().get_train_dataloader()
        args, data = self.args, self.train_dataset
        seed = args.seed if args.data_seed is None else args.data_seed
        batches = WholeEpochs(len(data), args.train_batch_size, args.dataloader_drop_last, seed)
        return DataLoader(
            data, batch_sampler=batches, collate_fn=self.data_collator, num_workers=args.dataloader_num_workers
        )

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        if self._stage and self._stage.features is not None:  # these methods' own code spares no parameter
            return [name for name, _ in model.named_parameters()]
        return [name for name in super().get_decay_parameter_names(model) if not is_scaling(name)]

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """The micro-batches of one step, and their mean size."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        return batches, sum(map(count_examples, batches)) / max(len(batches), 1)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if self._captured and self.optimizer and self._steps and self._steps.started:
            return self._captured(inputs, tuple(group["lr"] for group in self.optimizer.param_groups))
        self.method.progress = progress_of(self.state, self.args.learning_rate, self.optimizer)
        # A method may watch the first step through hooks, which a compiled graph would skip.
        steps = self._callback.protection.steps if self._callback and self._callback.protection else self._steps
        watched = steps and not steps.started and self.method.num_tasks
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
        if self._stage:
            inputs = self._stage.extend(inputs, int(self.method.progress.epoch), self.method.progress.steps)
        return self.method.loss(inputs, lambda batch: model_loss(model, batch)) * weight

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        require(math.isfinite(logs.get("loss", logs.get("train_loss", 0))), _DIVERGED.format("the loss is"))
        if "train_loss" in logs:  # the last entry, which comes before the task is remembered
            weights = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
            require(torch.nn.utils.get_total_norm(weights, math.inf).isfinite(), _DIVERGED.format("the weights are"))
        super().log(logs, *args, **kwargs)

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super()._save(output_dir, *args, **kwargs)
        if self._callback and not hasattr(self.model, "save_pretrained"):
            write(self.model, output_dir or self.args.output_dir or "")

    def _whole_step(self, batch: dict[str, Tensor]) -> Tensor:
        """It leaves no gradient, so the loop's own optimiser step has nothing to do."""
        assert self.optimizer
        loss = super().training_step(self.model, batch)
        self.optimizer.step()
        self.model.zero_grad()
        return loss

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        """`Trainer` would pass twice over a conv net's gradients, only to log that. Under fp16, it also unscales."""
        return grad_norm if self._whole_batches and not self.args.fp16 else super()._get_grad_norm(model, grad_norm)

    def _sample_batches(self, samples: int | None) -> Iterable[Any]:
        """This process's share of a seeded sample of the training set, which is the same for any number of them."""
        loader = self.get_train_dataloader()
        dataset: Any = loader.dataset
        size = self.args.train_batch_size
        if not self._stage:
            return sampled_batches(self.args, loader, samples)
        rows = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(self.args.seed))[:samples]
        return self.batches_of(
            dataset, rows, loader.collate_fn, _MAX_PROBE_BATCH if samples and self._whole_batches else size
        )

    def batches_of(self, dataset: Any, rows: Tensor, collate: Any = None, size: int | None = None) -> Iterable[Any]:
        """This process's share of the rows. Whole batches stay whole, so their statistics are those of one process."""
        collate, size = collate or self.data_collator, size or self.args.train_batch_size
        if self._whole_batches:
            batches = own_share([batch.tolist() for batch in whole_batches(rows, size)])
            return DataLoader(dataset, batch_sampler=batches, collate_fn=collate)
        return DataLoader(dataset, size, sampler=own_share(rows.tolist()), collate_fn=collate)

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
