"""`TaskTrainer` for the conv nets, whose norms need two images to a batch and whose steps take a GPU a millisecond."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from hf_nullspace.data.cache import whole_batches
from hf_nullspace.runtime.distributed import own_share, world_size
from hf_nullspace.runtime.graphs import CapturedStep
from hf_nullspace.training.task_trainer import TaskTrainer

# A sample up to this size is measured as one batch, as in the papers.
_MAX_PROBE_BATCH = 512


class ConvTrainer(TaskTrainer):
    train_dataset: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._captured = CapturedStep(self._whole_step) if self.can_capture() else None

    def can_capture(self) -> bool:
        """True on one GPU, for steps that are all alike and leave no state but the weights."""
        args = self.args
        plain_sgd = args.optim == "sgd" and not (args.optim_args or args.max_grad_norm or args.fp16)
        steady = args.lr_scheduler_type == "constant" and args.gradient_accumulation_steps == 1
        return args.device.type == "cuda" and world_size() == 1 and plain_sgd and steady and self.method.has_plain_steps

    def get_train_dataloader(self) -> DataLoader[Any]:
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        batches = _Epochs(len(self.train_dataset), args.train_batch_size, args.dataloader_drop_last, seed)
        workers = args.dataloader_num_workers
        return DataLoader(self.train_dataset, batch_sampler=batches, collate_fn=self.data_collator, num_workers=workers)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if not (self._captured and self._steps and self._steps.started):
            return super().training_step(model, inputs, num_items_in_batch)
        assert self.optimizer
        return self._captured(inputs, tuple(group["lr"] for group in self.optimizer.param_groups))

    def _whole_step(self, batch: dict[str, Tensor]) -> Tensor:
        """It leaves no gradient, so the loop's own optimiser step has nothing to do."""
        assert self.optimizer
        loss = super().training_step(self.model, batch)
        self.optimizer.step()
        self.model.zero_grad()
        return loss

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        """`Trainer` would pass twice over every gradient, only to log it. Under fp16, that also unscales them."""
        return super()._get_grad_norm(model, grad_norm) if self.args.fp16 else grad_norm

    def batches_of(self, dataset: Any, rows: Tensor, collate: Any = None, size: int | None = None) -> Iterable[Any]:
        """Whole batches go to each process, so that their statistics are those of a run with one."""
        batches = [batch.tolist() for batch in whole_batches(rows, size or self.args.train_batch_size)]
        return DataLoader(dataset, batch_sampler=own_share(batches), collate_fn=collate or self.data_collator)

    def _sample_batches(self, samples: int | None) -> Iterable[Any]:
        rows = self._sample_rows(len(self.train_dataset), samples)
        return self.batches_of(self.train_dataset, rows, size=samples and _MAX_PROBE_BATCH)


class _Epochs:
    """This process's part of each batch, shuffled anew for every pass. No image is repeated to fill a batch."""

    def __init__(self, count: int, size: int, drop_last: bool, seed: int) -> None:
        self.count, self.size = count, size * world_size()
        self.used = max(count - count % self.size, min(count, self.size)) if drop_last else count
        self.generator = torch.Generator().manual_seed(seed)

    def __len__(self) -> int:
        return len(whole_batches(torch.arange(self.used), self.size, 2 * world_size()))

    def __iter__(self) -> Iterator[list[int]]:
        order = torch.randperm(self.count, generator=self.generator)[: self.used]
        return (list(own_share(batch.tolist())) for batch in whole_batches(order, self.size, 2 * world_size()))
