"""A layer's weight, rescaled for each task within parts of a basis: W_t = W + Σ_j W B_j (Q_tj − I) B_jᵀ.

TRGP trains such scalings. They are a part of the model, under `LAYER.task_scaling`, because predicting needs them.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_nullspace.backbones.task_view import view
from hf_nullspace.errors import require

_MARK = ".task_scaling."


class TaskScaling(nn.Module):
    """One float32 basis, and for each task and each j the columns of it that are B_j, and Q_tj."""

    basis: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("basis", torch.zeros(0, 0))
        self.columns, self.scales = nn.Module(), nn.ParameterDict()
        self.training_task: int | None = None

    def forward(self, rows_NI: Tensor, of_weight: bool) -> Tensor:
        """Rows of the weight or of the input, such that their product with the other, unchanged, is the task's."""
        task = self.training_task if view.task is None else view.task
        scaled_NI = rows_NI
        for key in sorted(self.scales):
            if key.startswith(f"{task}_"):
                scale_KK = self.scales[key]
                basis_IK = self.basis[:, getattr(self.columns, key)]
                change_KK = scale_KK - torch.eye(len(scale_KK), device=scale_KK.device)
                scaled_NI = scaled_NI + rows_NI @ basis_IK @ (change_KK if of_weight else change_KK.mT) @ basis_IK.mT
        return scaled_NI


def is_scaling(key: str) -> bool:
    return _MARK in key


def add_scaling(layer: Any, task: int, basis_IK: Tensor, columns: Sequence[Tensor]) -> None:
    """Start a task's training, with a Q = I for each set of columns. The basis must begin with the earlier one."""
    scaling, device = _attach(layer), layer.weight.device
    scaling.requires_grad_(False)
    scaling.training_task = task
    if columns:
        scaling.basis = basis_IK.to(device, torch.float32)
    for index, indices_K in enumerate(columns):
        scaling.columns.register_buffer(f"{task}_{index}", indices_K.to(device, copy=True))
        scaling.scales[f"{task}_{index}"] = nn.Parameter(torch.eye(len(indices_K), device=device))


def scaling_state(model: nn.Module) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in model.state_dict().items() if is_scaling(key)}


def require_whole_scalings(tensors: Mapping[str, Tensor]) -> None:
    """For those read from a file: each Q is square, with a column of its layer's basis for each row."""
    for key, scale_KK in tensors.items():
        layer, found, index = key.partition(f"{_MARK}scales.")
        if found:
            basis_IK, columns_K = (tensors.get(layer + _MARK + part) for part in ("basis", f"columns.{index}"))
            fits = (
                basis_IK is not None
                and columns_K is not None
                and (basis_IK.dim(), columns_K.dim(), scale_KK.shape) == (2, 1, columns_K.shape * 2)
                and ((columns_K >= 0) & (columns_K < basis_IK.shape[1])).all()
            )
            require(fits, f"{key} does not fit its basis.")


def shape_scalings(model: nn.Module, shapes: Mapping[str, Sequence[int]]) -> None:
    """Replace the model's scalings by frozen ones whose `state_dict` has these keys and shapes, to be loaded into."""
    layers = dict(model.named_modules())
    for module in layers.values():
        if hasattr(module, "task_scaling"):
            del module.task_scaling, module.forward
    for key, shape in shapes.items():
        name, _, part = key.partition(_MARK)
        layer: Any = layers.get(name)
        fits = isinstance(layer, nn.Linear | nn.Conv2d) and re.fullmatch(r"basis|(scales|columns)\.\d+_\d+", part)
        require(fits, f"The model's weights do not fit its config: {key}.")
        scaling, zeros = _attach(layer), torch.zeros(tuple(shape), device=layer.weight.device)
        kind, _, index = part.partition(".")
        if kind == "scales":
            scaling.scales[index] = nn.Parameter(zeros, requires_grad=False)
        elif kind == "columns":
            scaling.columns.register_buffer(index, zeros.long())
        else:
            require(tuple(shape[:1]) in [(0,), (layer.weight[0].numel(),)], f"{key} does not fit its layer.")
            scaling.basis = zeros


def _attach(layer: Any) -> TaskScaling:
    if not hasattr(layer, "task_scaling"):
        layer.task_scaling, layer.forward = TaskScaling().to(layer.weight.device), partial(_scaled_forward, layer)
    return layer.task_scaling


@torch.compiler.disable  # it differs for each task and layer, and would be compiled anew for each
def _scaled_forward(layer: Any, inputs: Tensor) -> Tensor:
    if isinstance(layer, nn.Linear):  # a batch has fewer rows than a wide layer's weight
        return type(layer).forward(layer, layer.task_scaling(inputs, of_weight=False))  # type: ignore[operator]
    weight_OI = layer.task_scaling(layer.weight.flatten(1), of_weight=True)
    return layer._conv_forward(inputs, weight_OI.view(layer.weight.shape), layer.bias)
