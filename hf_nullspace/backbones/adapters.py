"""The PEFT config of a pretrained backbone: made from the settings, given by the user, or read from a file."""

import json
import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import fields
from typing import Any

from peft import PEFT_TYPE_TO_CONFIG_MAPPING, LoraConfig, PeftConfig
from pydantic import TypeAdapter
from torch import nn

from hf_nullspace.backbones.bottleneck import NullSpaceAdapterConfig, require_towers
from hf_nullspace.backbones.stack import find_stack
from hf_nullspace.config import ModelSettings
from hf_nullspace.errors import require

# Each of these makes a LoRA more than a product B A of one rank and scale, which is all that can be folded.
_NOT_PLAIN = (
    *("use_dora", "lora_bias", "rank_pattern", "alpha_pattern", "modules_to_save", "target_parameters"),
    *("trainable_token_indices", "layer_replication", "use_qalora", "alora_invocation_tokens"),
)


def settings_of(peft_config: Any) -> dict[str, Any]:
    """The model settings that go with a user's config."""
    require(isinstance(peft_config, PeftConfig), f"peft_config must be a PEFT config, not {peft_config!r}.")
    require(not peft_config.is_prompt_learning, "Prompt learning is for language models, and adapts no image tower.")
    start = getattr(peft_config, "init_lora_weights", True)
    require(start in (True, "gaussian"), f"init_lora_weights={start!r} changes the base model's output or weights.")
    if type(peft_config) is not LoraConfig or peft_config.bias != "none":
        return {"adapter": "peft"}
    if any(getattr(peft_config, key, None) for key in _NOT_PLAIN):
        return {"adapter": "peft"}
    rank = peft_config.r
    scale = peft_config.lora_alpha / (rank**0.5 if peft_config.use_rslora else rank)
    return {"adapter": "lora", "adapter_bottleneck": rank, "adapter_scale": scale}


def adapter_config(settings: ModelSettings, model: Any, given: Any = None) -> Any:
    """The config for this model, or None if it is to have no adapter."""
    require(given or settings.adapter != "peft", "The adapter peft is one that Python passes as peft_config.")
    if settings.adapter == "none":
        return None
    if given:
        config = deepcopy(given)
        if isinstance(config, LoraConfig) and not (config.target_modules or config.target_parameters):
            config.target_modules = _lora_targets(settings, model)
        if getattr(config, "exclude_modules", "") is None and "siglip" in model.config.model_type:
            config.exclude_modules = r".*head\.attention.*"  # it reads its weights without calling their layers
        return _for_images(config)
    if settings.adapter == "lora":
        require(settings.adapter_experts == 1, "adapter_experts is for the adapter bottleneck.")
        rank = settings.adapter_bottleneck
        return LoraConfig(
            r=rank,
            lora_alpha=rank * settings.adapter_scale,  # type: ignore[arg-type]
            lora_dropout=settings.adapter_dropout,
            target_modules=_lora_targets(settings, model),
        )
    found = find_stack(getattr(model, "vision_model", model))
    return NullSpaceAdapterConfig(
        towers=settings.adapter_towers,
        layers=_layers(settings, len(found[1])) if found and settings.adapter_depth else settings.adapter_layers,
        bottleneck=settings.adapter_bottleneck,
        dropout=settings.adapter_dropout,
        scale=settings.adapter_scale,
        use_bias=settings.adapter_bias,
        experts=settings.adapter_experts,
        top_k=settings.adapter_top_k,
    )


def config_values(config: Any) -> dict[str, Any]:
    return json.loads(json.dumps(config.to_dict(), default=sorted))  # PEFT holds lists of names as sets


def read_config(values: dict[str, Any], shapes: Mapping[str, Any]) -> Any:
    """From the `adapter_config.json` of a stranger, whose tensors have these shapes."""
    kind: Any = PEFT_TYPE_TO_CONFIG_MAPPING.get(TypeAdapter(str).validate_python(values.get("peft_type")))  # type: ignore[call-overload]
    require(kind, f"its peft_type {values['peft_type']!r} is unknown.")
    sides = {side for shape in shapes.values() for side in shape}
    if kind is NullSpaceAdapterConfig:
        config = TypeAdapter(NullSpaceAdapterConfig).validate_python(
            values | {"modules_to_save": None, "task_type": None}
        )
        units = {shape[:1] for name, shape in shapes.items() if name.endswith("_down.weight")}
        require(units == {(config.bottleneck * config.experts,)}, "its sizes are not those of the adapter's weights.")
        return _for_images(config)
    require(not (values.get("megatron_config") or values.get("layer_replication")), "it asks for more than an adapter.")
    try:
        config = kind(
            **{field.name: values[field.name] for field in fields(kind) if field.init and field.name in values}
        )
        ranks = [getattr(config, "r", 0), *(getattr(config, "rank_pattern", None) or {}).values()]
        require(max(ranks) <= max(sides, default=0), "its sizes are not those of the adapter's weights.")
    except (TypeError, AttributeError, KeyError) as error:
        raise ValueError(error) from error
    settings_of(config)
    return _for_images(config)


def _for_images(config: Any) -> Any:
    """With a task type, PEFT would wrap the model for text."""
    config.inference_mode, config.task_type = False, None
    config.base_model_name_or_path = config.revision = None
    return config


def _layers(settings: ModelSettings, depth: int) -> list[int]:
    layers = settings.adapter_layers or list(range(min(round(settings.adapter_depth * depth), depth - 1), depth))
    missing = [layer for layer in layers if not 0 <= layer < depth]
    require(not missing, f"The adapter's layers {missing} are not among the tower's 0 to {depth - 1}.")
    return layers


def _lora_targets(settings: ModelSettings, model: Any) -> str:
    """A pattern for the linear maps of the chosen layers. In a tower with no stack, each map counts as a layer."""
    require_towers(settings.adapter_towers, settings.adapter_layers)
    patterns = []
    for kind in settings.adapter_towers:
        prefix = f"{kind}_model." if hasattr(model, f"{kind}_model") else ""
        if not prefix and kind == "text":
            continue
        tower = model.get_submodule(prefix[:-1])
        if found := find_stack(tower):
            layers, maps = _layers(settings, len(found[1])), _linear_maps(found[1][0])
            patterns.append(rf"{re.escape(prefix + found[0])}\.({'|'.join(map(str, layers))})\.({'|'.join(maps)})")
        else:
            maps = _linear_maps(tower)
            patterns += [re.escape(prefix) + maps[index] for index in _layers(settings, len(maps))]
    require(patterns, "The model has no text tower to adapt. Set adapter_towers to vision.")
    return "|".join(patterns)


def _linear_maps(module: nn.Module) -> list[str]:
    return [
        re.escape(name)
        for name, child in module.named_modules()
        if type(child) in (nn.Linear, nn.Conv2d) and getattr(child, "groups", 1) == 1
    ]
