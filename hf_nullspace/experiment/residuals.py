"""How far a task's change of the weights moved each layer's outputs on the task before it."""

from typing import Any

import torch
from datasets import Dataset
from torch import Tensor

from hf_nullspace.backbones.base import Backbone
from hf_nullspace.backbones.task_view import viewing
from hf_nullspace.classifier.classifier import ContinualClassifier
from hf_nullspace.classifier.state import ModelState
from hf_nullspace.data.columns import find_image_column, image_sources
from hf_nullspace.rules.layers import Layer, LayerChoice, input_rows
from hf_nullspace.rules.probe import watching_inputs
from hf_nullspace.runtime.distributed import own_share, total


def residuals(classifier: ContinualClassifier, before: ModelState, old_task: Dataset, samples: int) -> dict[str, float]:
    """‖ΔW X‖_F / ‖X‖_F for each layer that tasks change, outside the text tower.

    ΔW is the change since `before`, and X the layer's inputs then, on a sample of the old task's images.
    """
    backbone, after = classifier.backbone, _matrices(classifier.backbone)
    sums = {name: torch.zeros(2, device=backbone.device) for name in after}

    def observe(name: str, inputs: Tensor) -> None:
        layer, change_OI = after[name][0], changes[name]
        rows_NI = input_rows(getattr(layer, "base_layer", layer), inputs)
        rows_NI = rows_NI[:, : change_OI.shape[1]].float()  # less the gates of any experts
        with torch.autocast(backbone.device.type, enabled=False):
            sums[name] += torch.stack([(rows_NI @ change_OI.mT).square().sum(), rows_NI.square().sum()])

    backbone.load_weights(before.weights)
    try:
        changes = {name: after[name][1] - matrix_OI for name, (_, matrix_OI) in _matrices(backbone).items()}
        if any(change_OI.any() for change_OI in changes.values()):
            rows = torch.randperm(len(old_task), generator=torch.Generator().manual_seed(0))[:samples].tolist()
            sources = image_sources(old_task.select(own_share(rows)), find_image_column(old_task.features))
            layers = {name: layer for name, (layer, _) in after.items()}
            with viewing(len(before.manifest.tasks) - 1), watching_inputs(layers, observe):
                backbone.read(sources).features()
    finally:
        backbone.load_weights(classifier.state.weights)
    squares = {name: total(pair).tolist() for name, pair in sums.items()}
    return {name: (moved / size) ** 0.5 if size else 0.0 for name, (moved, size) in squares.items()}


def _matrices(backbone: Backbone) -> dict[str, tuple[Any, Tensor]]:
    folded = backbone.folded_changes()
    return {
        name: (layer, folded[layer] if layer in folded else layer.get_parameter("weight").detach().flatten(1).clone())
        for name, layer in LayerChoice().chosen(backbone)
        if layer in folded or (isinstance(layer, Layer) and layer.weight.requires_grad)
    }
