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


class PackedLinear(nn.Module):
    """`linear`, followed by the tanh form of GELU if `gelu` is set. Without gradients, the two are fused."""

    def __init__(self, linear: nn.Linear, gelu: bool = False) -> None:
        super().__init__()
        self.weight, self.bias, self.gelu = linear.weight, linear.bias, gelu
        self._packed: dict[bool, Tensor] = {}

    def forward(self, inputs: Tensor) -> Tensor:
        if self.weight.dtype != torch.bfloat16 or torch.compiler.is_compiling():
            outputs = nn.functional.linear(inputs, self.weight, self.bias)
        elif inputs.requires_grad:
            outputs = _Product.apply(inputs.bfloat16(), self)
        else:
            return self.multiply(inputs.bfloat16(), gelu=self.gelu)
        return nn.functional.gelu(outputs, approximate="tanh") if self.gelu else outputs

    def multiply(self, inputs: Tensor, transposed: bool = False, gelu: bool = False) -> Tensor:
        """x Wᵀ + b, or x W if `transposed`. Each layout is made at its first use, so predicting holds only one."""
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
