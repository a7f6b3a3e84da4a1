"""In a model of the user's, nothing trains unprotected unless `exclude_modules` says so, or it is new."""

import logging
from typing import Any

from peft.tuners.lora import LoraLayer
from torch import nn

from hf_nullspace.errors import require
from hf_nullspace.rules.base import LayerRule, Rule
from hf_nullspace.rules.layers import Layer

logger = logging.getLogger(__name__)

_WAY_OUT = "Freeze it, or name it in exclude_modules to let it train freely."


def require_protectable(model: nn.Module, rule: Rule) -> list[nn.Parameter]:
    """Refuse trainable matrices that no projector fits. Returns the other stray parameters, held as biases are.

    Those are vectors, and offsets that are broadcast over the batch, such as a ViT's class token and positions.
    """
    if not isinstance(rule, LayerRule):
        return []
    others = rule.config.other_parameters(model)
    if matrices := [name for name, parameter in others.items() if parameter.ndim > 1 and len(parameter) > 1]:
        more = f" (and {len(matrices) - 1} more, such as {matrices[1]})" if len(matrices) > 1 else ""
        require(
            False, f"{matrices[0]}{more} is no linear layer, convolution or LoRA, so it cannot be protected. {_WAY_OUT}"
        )
    for name, lora in _trained_loras(model, rule).items():
        base = lora.get_base_layer()
        plain = not (lora.lora_variant or isinstance(base, nn.MultiheadAttention) or hasattr(lora, "parameter_name"))
        require(plain, f"{name} is a variant of LoRA, such as DoRA, that cannot be protected. {_WAY_OUT}")
        count = sum(B.weight.requires_grad for B in lora.lora_B.values())
        require(count == 1, f"{name} trains {count} LoRAs at once. Train one at a time.")
    return list(others.values()) if rule.num_tasks else []


def require_remembered(model: nn.Module, rule: Rule) -> None:
    """Refuse a LoRA that the memory does not fit. Any other layer that it lacks may be a new task's own head."""
    if not isinstance(rule, LayerRule) or not rule.num_tasks:
        return
    remembered, loras = {key.partition("/")[0] for key in rule.memory}, _trained_loras(model, rule)
    for name, lora in loras.items():
        factors = {f"{name}.lora_B.{key}": B for key, B in lora.lora_B.items() if B.weight.requires_grad}
        if name not in remembered and any(key.startswith(f"{name}.lora_") for key in remembered):
            require(
                all(key in remembered and B.weight.any() for key, B in factors.items()),
                f"{name} has a fresh LoRA, and this method remembers the factors of the one before, which say nothing "
                "about it. Go on training the old LoRA, or use nullspace_lora from the first task on.",
            )
        else:
            require(
                name in remembered,
                f"{name} was not measured in earlier tasks, so its LoRA would train unprotected. Target the same "
                "layers as before, give keep examples of those tasks, or name it in exclude_modules.",
            )
    free = [
        name
        for name, layer in rule.config.chosen(model)
        if isinstance(layer, Layer) and layer.weight.requires_grad
        if name not in remembered and name.partition(".lora_")[0] not in loras
    ]
    if free:
        logger.warning("Earlier tasks did not train %s, so this task changes it freely.", ", ".join(free[:3]))


def _trained_loras(model: nn.Module, rule: LayerRule) -> dict[str, Any]:
    return {
        name: module
        for name, module in rule.config.chosen(model)
        if isinstance(module, LoraLayer) and any(p.requires_grad for p in module.lora_B.parameters())
    }
