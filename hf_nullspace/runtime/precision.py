"""Which number format a device is fast in, and how to get plain float32 when it matters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


def has_fast_bf16(device: torch.device) -> bool:
    """True where bf16 runs in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


@contextmanager
def exact_products(device: torch.device) -> Iterator[None]:
    """Switch off autocast and TF32, either of which would round a projection to three digits."""
    backends: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
    previous = [(backend, backend.fp32_precision) for backend in backends] if device.type == "cuda" else []
    try:
        for backend, _ in previous:
            backend.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for backend, precision in previous:
            backend.fp32_precision = precision


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Run `model` in float32, even if its weights are held in 16 bits or its forward pass turns autocast on."""
    device = next(model.parameters()).device
    tensors = chain(model.parameters(), model.buffers())
    narrow = [(tensor, tensor.data) for tensor in tensors if tensor.dtype in (torch.bfloat16, torch.float16)]
    try:
        for tensor, data in narrow:
            tensor.data = data.float()
        with exact_products(device), _WithoutAutocast(device.type):
            yield
    finally:
        for tensor, data in narrow:
            tensor.data = data


class _WithoutAutocast(TorchFunctionMode):
    """Acts on each operation, because accelerate enters autocast inside a prepared model's `forward`."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type = device_type

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch.autocast(self.device_type, enabled=False):
            return func(*args, **(kwargs or {}))
