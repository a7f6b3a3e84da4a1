"""A frozen bf16 linear layer for the CPU, which keeps its weight in the layout of oneDNN's kernels.

`nn.Linear` rearranges its weight into that layout on every call. The two operators used here are the ones with which
`torch.compile` avoids that for frozen models; they need no compiler.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

# The layout is chosen for a number of rows, and suits any large one.
_TYPICAL_ROWS = 1024


def can_pack() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class PackedLinear(nn.Linear):
    """A plain linear layer becomes one through `adopt`, and keeps its place in the model."""

    _packed: dict[bool, Tensor]

    @classmethod
    def adopt(cls, linear: Any) -> None:
        linear.__class__ = cls
        linear.unpack()

    def unpack(self) -> None:
        """The weight has changed."""
        self._packed = {}

    @property
    def is_fast(self) -> bool:
        return self.weight.dtype == torch.bfloat16 and not torch.compiler.is_compiling()

    def forward(self, input: Tensor) -> Tensor:
        if not self.is_fast:
            return super().forward(input)
        return _Product.apply(input.bfloat16(), self) if input.requires_grad else self.multiply(input.bfloat16())

    def multiply(self, inputs: Tensor, transposed: bool = False, gelu: bool = False) -> Tensor:
        """x Wᵀ + b, then the tanh form of GELU if `gelu`; or x W if `transposed`. Each layout is made at first use."""
        if transposed not in self._packed:
            weight = self.weight.mT.contiguous() if transposed else self.weight
            self._packed[transposed] = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        activation: tuple[Any, ...] = ("gelu", [], "tanh") if gelu else ("none", [], "")
        bias = None if transposed else self.bias
        return torch.ops.mkldnn._linear_pointwise(inputs, self._packed[transposed], bias, *activation)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packed": {}}  # packed tensors cannot be copied


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: PackedLinear) -> Tensor:
        context.layer = layer
        return layer.multiply(inputs)

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return context.layer.multiply(grad, transposed=True), None
