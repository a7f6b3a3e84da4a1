"""The layers in which the conv nets differ from torch's own."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_nullspace.backbones.task_view import view
from hf_nullspace.runtime.precision import exact_products
from hf_nullspace.subspace.projector import linear


class TaskNorm(nn.modules.batchnorm._NormBase):
    """Batch normalisation that keeps one mean and variance for each task, in place of running ones."""

    task_mean: Tensor
    task_var: Tensor

    def __init__(self, num_features: int, num_tasks: int) -> None:
        super().__init__(num_features, track_running_stats=False)
        self.register_buffer("task_mean", torch.zeros(num_tasks, num_features))
        self.register_buffer("task_var", torch.ones(num_tasks, num_features))

    def forward(self, inputs: Tensor) -> Tensor:
        own = view.batch_statistics
        mean, var = (None, None) if own else (self.task_mean[view.task], self.task_var[view.task])
        return nn.functional.batch_norm(inputs, mean, var, self.weight, self.bias, own, 0.0, self.eps)


class Dropout(nn.Dropout):
    """On a CPU, torch's own mask takes a third of an AlexNet step. This one spends 16 random bits on each element."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or input.device.type != "cpu":
            return super().forward(input)
        bits = torch.empty(math.ceil(input.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
        levels = bits.view(torch.int16).as_strided(input.shape, torch.empty_like(input, device="meta").stride())
        return input * levels.ge_(round(self.p * 2**16) - 2**15).to(input.dtype).mul_(1 / (1 - self.p))


class EarlyProjectedLinear(nn.Linear):
    """A layer without bias that can project its weight's gradient as it forms it: G P = Dᵀ (X P).

    A batch has far fewer rows than these weights have, so this costs a small part of what G P does.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)
        self.operator: Callable[[Tensor], Tensor] | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.operator is None or not torch.is_grad_enabled():
            return super().forward(input)
        return _ProjectedProduct.apply(input, self.weight, self.operator)


class _ProjectedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows_NI: Tensor, weight_OI: Tensor, operator: Callable[[Tensor], Tensor]) -> Tensor:
        device = rows_NI.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight_OI.dtype
        rows_NI, cast_OI = rows_NI.to(dtype), weight_OI.to(dtype)
        ctx.save_for_backward(rows_NI, cast_OI)
        ctx.operator, ctx.dtype = operator, weight_OI.dtype
        return rows_NI @ cast_OI.mT

    @staticmethod
    def backward(ctx: Any, grad_NO: Tensor) -> tuple[Tensor, Tensor, None]:
        rows_NI, weight_OI = ctx.saved_tensors
        with exact_products(rows_NI.device):
            return grad_NO @ weight_OI, linear(grad_NO.to(ctx.dtype).mT, ctx.operator(rows_NI.to(ctx.dtype)).mT), None
