"""How far a task's change of the weights moved each layer's outputs on the task before it."""

import torch
from datasets import Dataset
from torch import Tensor

from hf_nullspace.classifier.classifier import ContinualClassifier
from hf_nullspace.classifier.state import ModelState
from hf_nullspace.data.cache import decode
from hf_nullspace.data.columns import find_image_column, image_sources
from hf_nullspace.methods.layers import LayerChoice, input_rows
from hf_nullspace.methods.probe import watching_inputs
from hf_nullspace.models.task_view import viewing
from hf_nullspace.runtime.distributed import own_share, total


def residuals(classifier: ContinualClassifier, before: ModelState, old_task: Dataset, samples: int) -> dict[str, float]:
    """‖ΔW X‖_F / ‖X‖_F for each trainable layer outside the text tower.

    ΔW is the change since `before`, and X the layer's inputs then, on a sample of the old task's images.
    """
    encoder, scorer = classifier.encoder, classifier.scorer
    layers = LayerChoice().layers(encoder)
    after = {name: layer.weight.detach().clone() for name, layer in layers.items()}
    sums = {name: torch.zeros(2, device=encoder.device) for name in layers}

    def observe(name: str, inputs: Tensor) -> None:
        change_OI = (after[name] - layers[name].weight).flatten(1)
        rows_NI = input_rows(layers[name], inputs)[:, : change_OI.shape[1]].float()  # less the gates of any experts
        with torch.autocast(encoder.device.type, enabled=False):
            sums[name] += torch.stack([(rows_NI @ change_OI.mT).square().sum(), rows_NI.square().sum()])

    encoder.load_weights(before.weights)
    try:
        if not all(torch.equal(after[name], layer.weight) for name, layer in layers.items()):
            rows = torch.randperm(len(old_task), generator=torch.Generator().manual_seed(0))[:samples].tolist()
            sources = image_sources(old_task.select(own_share(rows)), find_image_column(old_task.features))
            pixels = decode(sources, classifier.manifest.preprocessing)
            with viewing(len(before.manifest.tasks) - 1), watching_inputs(layers, observe):
                scorer.features(pixels)
    finally:
        encoder.load_weights(classifier.state.weights)
    squares = {name: total(pair).tolist() for name, pair in sums.items()}
    return {name: (moved / size) ** 0.5 if size else 0.0 for name, (moved, size) in squares.items()}
