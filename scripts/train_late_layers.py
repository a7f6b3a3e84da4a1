"""`hf-nullspace train`, for trying many settings on a CPU with a recipe that adapts only late layers.

The frozen layers below the first adapter run once for each image and prompt, in all runs together. Their outputs go
into the feature cache, at about 1 MB an image on ViT-B/16. The recipe must not crop, or no image would come twice.
"""

import sys
from functools import partial
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from hf_nullspace.catalog import DEFAULT_CHECKPOINT, DEFAULT_METHOD, with_defaults
from hf_nullspace.cli import main
from hf_nullspace.data.feature_cache import FeatureCache
from hf_nullspace.errors import require
from hf_nullspace.models.checkpoint import fingerprint
from hf_nullspace.models.encoder import Encoder, layer_at
from hf_nullspace.models.speedups import transformer_layers

HEAD_DEPTH = with_defaults(DEFAULT_METHOD, DEFAULT_CHECKPOINT, {})["head_depth"]


@torch.no_grad()
def through(cache: FeatureCache, forwards: list[Any], hidden_BTD: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    def compute(missing: list[Tensor]) -> Tensor:
        rows_BTD = torch.stack(missing)
        for forward in forwards:
            rows_BTD = forward(rows_BTD, *args, **kwargs)
        return rows_BTD.float().flatten(1)

    outputs = cache.rows(hidden_BTD, lambda row_TD: row_TD.float().cpu().numpy().tobytes(), compute)
    return torch.cat(list(outputs)).view_as(hidden_BTD).to(hidden_BTD)


class CachingEncoder(Encoder):
    def __init__(self, checkpoint: Any, model: Any, *args: Any) -> None:
        weights = fingerprint(model)
        super().__init__(checkpoint, model, *args)
        first = min(self.config.layers or [0])
        require(first and checkpoint.model_type == "siglip", "This script needs SigLIP, and adapter_layers without 0.")
        # The default head reads the input of one layer, so a cached stretch has to end there.
        self.first, self.cut = first, min(first, layer_at(HEAD_DEPTH, self.vision_tower.config))
        arithmetic = f"{self.device.type} {self.dtype}"
        for start, stop in pairwise(sorted({0, self.cut, first})):
            cache = FeatureCache({"weights": weights, "layers": [start, stop], "arithmetic": arithmetic})
            for tower in (self.vision_tower, self.base.text_model):
                layers: list[Any] = transformer_layers(tower)[start:stop]
                layers[0].forward = partial(through, cache, [layer.forward for layer in layers])
                for layer in layers[1:]:
                    layer.forward = lambda hidden_BTD, *args, **kwargs: hidden_BTD

    def wide_features(self, pixel_values: Tensor, depth: float) -> Tensor:
        layer = layer_at(depth, self.vision_tower.config)
        require(layer == self.cut or layer >= self.first, "This head_depth lies within the cached layers.")
        return super().wide_features(pixel_values, depth)


if __name__ == "__main__":
    with patch("hf_nullspace.classifier.classifier.Encoder", CachingEncoder):
        sys.exit(main(["train", *sys.argv[1:]]))
