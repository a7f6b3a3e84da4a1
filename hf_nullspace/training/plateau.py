"""The GPCNS paper's schedule: lower the rate when the validation loss stalls, and end on the best weights."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl

from hf_nullspace.errors import require


class Plateau(TrainerCallback):
    """After `patience` epochs with no new lowest loss, divides the rate by `factor`. It stops below `min_rate`.

    A lower rate goes on from the present weights, not from the best ones. A NaN loss is no improvement.
    """

    def __init__(self, validation_loss: Callable[[], float], patience: int, factor: float, min_rate: float) -> None:
        self.validation_loss, self.patience, self.factor, self.min_rate = validation_loss, patience, factor, min_rate

    def on_train_begin(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        model: nn.Module = kwargs["model"]
        self._weights: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._best = [weight.detach().clone() for weight in self._weights]
        self.lowest, self._rate, self._left = math.inf, args.learning_rate, self.patience

    def on_epoch_end(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        if (loss := self.validation_loss()) < self.lowest:
            self.lowest, self._left = loss, self.patience
            _copy(self._best, self._weights)
            return
        self._left -= 1
        if not self._left:
            self._rate, self._left = self._rate / self.factor, self.patience
            control.should_training_stop |= self._rate < self.min_rate
            scheduler = kwargs["lr_scheduler"]
            scheduler.base_lrs = [rate / self.factor for rate in scheduler.base_lrs]
            for group in scheduler.optimizer.param_groups:
                group["lr"] /= self.factor

    def on_train_end(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        require(math.isfinite(self.lowest), "Training diverged: no validation loss is finite. Lower the learning rate.")
        _copy(self._weights, self._best)


@torch.no_grad()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)
