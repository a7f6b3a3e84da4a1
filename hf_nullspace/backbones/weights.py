"""Handing a network's learned tensors out, and checking those that come back."""

from collections.abc import Mapping

from torch import Tensor

from hf_nullspace.errors import require


def copy_to_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}


def require_fitting(given: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    left, right = ({(name, tensor.shape) for name, tensor in tensors.items()} for tensors in (given, expected))
    wrong = sorted({name for name, _ in left ^ right})
    require(not wrong, f"The model's weights do not fit its config: {', '.join(wrong[:3])}.")


def not_finite(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of those with a NaN or an infinity."""
    return sorted(name for name, tensor in tensors.items() if not tensor.isfinite().all())
