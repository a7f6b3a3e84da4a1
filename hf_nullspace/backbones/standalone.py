"""A pretrained backbone as a float32 model of its own, with any adapter that is linear merged into its weights."""

import re
from copy import deepcopy
from functools import reduce
from typing import Any

import torch
from peft import get_peft_model, set_peft_model_state_dict
from torch import Tensor

from hf_nullspace.backbones.base import Blueprint, Tensors
from hf_nullspace.backbones.bottleneck import NullSpaceAdapterConfig
from hf_nullspace.backbones.checkpoint import load_verified
from hf_nullspace.backbones.modeling_nullspace_classifier import NullSpaceClassifier, NullSpaceClassifierConfig, pooled
from hf_nullspace.backbones.pretrained import saved_config
from hf_nullspace.backbones.sizing import fit_to_size
from hf_nullspace.backbones.stack import find_stack, layer_at
from hf_nullspace.errors import UsageError, require


@torch.no_grad()
def standalone_model(
    blueprint: Blueprint, adapter: Any, weights: Tensors, head: Tensors, maps: list[Tensor], classes: list[str]
) -> NullSpaceClassifier:
    """`maps` are matrices that act on the embedding before the head does."""
    base = load_verified(blueprint.base_model, blueprint.base_fingerprint)
    options = fit_to_size(getattr(base, "vision_model", base), blueprint.model.image_size)
    bottleneck = adapter if isinstance(adapter, NullSpaceAdapterConfig) else None
    require(not bottleneck or bottleneck.experts == 1, "A model with several experts in a layer has no export.")
    if adapter and not bottleneck:
        base = _merged(base, deepcopy(saved_config(blueprint, adapter, weights)), weights)
    tower = getattr(base, "vision_model", base).eval()
    prefix = "" if tower is base else "vision_model."

    names = [name for name, _ in tower.named_modules()]
    targets = [name for name in names if bottleneck and re.fullmatch(bottleneck.target_modules, prefix + name)]
    layers = dict(name.rsplit(".", 1) for name in targets if not name.endswith(".mlp"))
    maps = [*maps, *([base.visual_projection.weight] if hasattr(base, "visual_projection") else [])]
    size = pooled(tower(torch.zeros(1, 3, *blueprint.preprocessing.size), **options)).shape[1]
    is_wide = head["weight"].shape[1] > (len(maps[0]) if maps else size)
    stack = find_stack(tower) if is_wide else None
    sizes = bottleneck or NullSpaceAdapterConfig()
    config = NullSpaceClassifierConfig(
        vision_config=tower.config,
        projection_dim=len(maps[0]) if maps else None,
        adapted_layers=layers,
        bottleneck=sizes.bottleneck,
        adapter_scale=sizes.scale,
        adapter_bias=sizes.use_bias,
        token_layer=stack and f"{stack[0]}.{layer_at(blueprint.model.head_depth, len(stack[1]))}",
        sizes=(size, head["weight"].shape[1]),
        tower_options=options,
        head_shapes={key: list(tensor.shape) for key, tensor in head.items() if key not in ("weight", "bias")},
        id2label=dict(enumerate(classes)),
        label2id={name: class_id for class_id, name in enumerate(classes)},
    )
    config.vision_config.name_or_path = ""  # it may be a local path

    model = NullSpaceClassifier(config)
    model.tower.load_state_dict(tower.state_dict())
    model.classifier.load_state_dict(head)
    if maps:
        model.projection.load_state_dict({"weight": reduce(torch.matmul, maps)})
    for layer, module in zip(layers, model.adapters, strict=True):
        stored = f"base_model.model.{prefix}{layer}.mlp.nullspace_"
        module.load_state_dict({key: weights[stored + key] for key in module.state_dict()})
    return model.eval()


def _merged(base: Any, config: Any, weights: Tensors) -> Any:
    config.base_model_name_or_path = None
    with torch.random.fork_rng(devices=[]):
        model: Any = get_peft_model(base, config)
    set_peft_model_state_dict(model, dict(weights))
    try:
        return model.merge_and_unload()
    except (NotImplementedError, AttributeError) as error:
        raise UsageError(
            f"A {config.peft_type.value} adapter cannot be merged, so this model has no export."
        ) from error
