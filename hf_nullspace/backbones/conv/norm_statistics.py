"""Measuring what a trunk's norms see, storing it for a task, and keeping it true while the trunk moves."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from hf_nullspace.backbones.conv.layers import TaskNorm
from hf_nullspace.backbones.task_view import viewing

Statistics = dict[TaskNorm, tuple[Tensor, Tensor]]
"""The mean and the variance of each norm's input."""


def norms_of(trunk: nn.Module) -> list[TaskNorm]:
    return [module for module in trunk.modules() if isinstance(module, TaskNorm)]


@torch.no_grad()
def measure(trunk: nn.Module, task: int, batches: Iterable[Tensor]) -> Statistics:
    """Over batches of `pixel_values` of about one size, without dropout, under the task's scalings."""
    seen: dict[TaskNorm, list[Tensor]] = {norm: [] for norm in norms_of(trunk)}

    def add(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        rows_NC = inputs[0].movedim(1, -1).flatten(0, -2)
        seen[norm].append(torch.stack([rows_NC.mean(0), rows_NC.square().mean(0)]))

    with ExitStack() as stack, viewing(task, batch_statistics=True):
        for norm in seen:
            stack.enter_context(norm.register_forward_pre_hook(add))
        for pixel_values in batches if seen else ():
            trunk.eval()(pixel_values)
    moments = {norm: torch.stack(parts).mean(0) for norm, parts in seen.items()}
    return {norm: (mean_C, (square_C - mean_C**2).clamp(min=0)) for norm, (mean_C, square_C) in moments.items()}


def append(statistics: Statistics) -> None:
    """Store them as a new task's."""
    for norm, (mean_C, var_C) in statistics.items():
        norm.task_mean, norm.task_var = (
            torch.cat([norm.task_mean, mean_C[None]]),
            torch.cat([norm.task_var, var_C[None]]),
        )


def carry(task: int, before: Statistics, after: Statistics) -> None:
    """Move an old task's stored statistics by the affine map that took other images' from `before` to `after`."""
    for norm, (mean_C, var_C) in after.items():
        old_mean_C, old_var_C = before[norm]
        ratio_C = (var_C + norm.eps) / (old_var_C + norm.eps)
        norm.task_mean[task] = mean_C + (norm.task_mean[task] - old_mean_C) * ratio_C.sqrt()
        norm.task_var[task] *= ratio_C
