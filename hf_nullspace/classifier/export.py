"""A stand-alone folder for `transformers.pipeline("image-classification", ..., trust_remote_code=True)`."""

import os
import re
from functools import reduce
from pathlib import Path

import torch

from hf_nullspace.classifier.state import ModelState
from hf_nullspace.errors import UsageError, require
from hf_nullspace.files import filling, is_vacant
from hf_nullspace.models.adapter import NullSpaceAdapterConfig
from hf_nullspace.models.checkpoint import load_verified
from hf_nullspace.models.encoder import layer_at
from hf_nullspace.models.modeling_nullspace_classifier import NullSpaceClassifier, NullSpaceClassifierConfig


def export_model(state: ModelState, folder: str | os.PathLike[str]) -> None:
    """Write the float32 vision tower, its adapters, the head and the image processor to a new or empty folder."""
    folder, manifest, adapter = Path(folder).expanduser(), state.manifest, state.config
    if state.differs_by_task or not isinstance(adapter, NullSpaceAdapterConfig):
        instead = "AutoModel, after `import hf_nullspace.models`" if state.is_conv else "ContinualClassifier"
        raise UsageError(f"This model takes a pass of its own for each task, so it has no export. Use {instead}.")
    require(
        adapter.experts == 1 and state.shared.keys() <= {"map"},
        f"An export has one adapter in each layer and a linear head, which this {manifest.method} model does not fit.",
    )
    require(is_vacant(folder), f"{folder} is not empty. Export to a new folder; nothing in this one was touched.")
    require(len(manifest.classes) > 1, "A model needs two classes to be exported: a pipeline scores one by a sigmoid.")
    base = load_verified(manifest.base_model, manifest.base_model, manifest.base_fingerprint)
    tower = getattr(base, "vision_model", base)
    prefix = "" if tower is base else "vision_model."

    targets = [name for name, _ in tower.named_modules() if re.fullmatch(adapter.target_modules, prefix + name)]
    layers = dict(name.rsplit(".", 1) for name in targets if not name.endswith(".mlp"))
    # A map of the embedding, such as RAPF's, joins CLIP's own projection.
    maps = [*state.shared.values(), *([base.visual_projection.weight] if hasattr(base, "visual_projection") else [])]
    config = NullSpaceClassifierConfig(
        vision_config=tower.config,
        projection_dim=len(maps[0]) if maps else None,
        adapted_layers=layers,
        bottleneck=adapter.bottleneck,
        adapter_scale=adapter.scale,
        adapter_bias=adapter.use_bias,
        token_layer=layer_at(manifest.head_depth, tower.config) if manifest.head_depth else None,
        id2label=dict(enumerate(manifest.classes)),
        label2id={name: class_id for class_id, name in enumerate(manifest.classes)},
    )
    config.vision_config.name_or_path = ""  # it may be a local path

    model = NullSpaceClassifier(config)
    model.tower.load_state_dict(tower.state_dict())
    model.classifier.load_state_dict(state.head)
    if maps:
        model.projection.load_state_dict({"weight": reduce(torch.matmul, maps)})
    for layer, module in zip(layers, model.adapters, strict=True):
        stored = f"base_model.model.{prefix}{layer}.mlp.nullspace_"
        module.load_state_dict({key: state.weights[stored + key] for key in module.state_dict()})

    NullSpaceClassifierConfig.register_for_auto_class()
    NullSpaceClassifier.register_for_auto_class("AutoModelForImageClassification")
    with filling(folder) as scratch:
        model.save_pretrained(scratch)
        manifest.base_model.load_image_processor().save_pretrained(scratch)
