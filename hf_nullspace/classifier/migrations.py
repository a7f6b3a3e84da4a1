"""Reading a model of an earlier format as one of the present format. Each function takes one step."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hf_nullspace.classifier.state import HEAD_MEMORY
from hf_nullspace.registry import with_defaults

_ADAPTER_KEYS = ("towers", "layers", "bottleneck", "dropout", "scale", "experts", "top_k")


def manifest_from_1(values: dict[str, Any], read_json: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    """Format 1 had its model settings in three places, and an idle adapter under the methods that train none."""
    own = with_defaults(values["method"], values["base_model"]["model_type"], {"method_args": values["method_args"]})
    model = {key: own[key] for key in ("adapter", "head")}
    model |= {"prompt": values["prompt"], "head_depth": values.get("head_depth", 0.0)}
    if own["adapter"] != "none":
        adapter = read_json("adapter_config.json")
        model |= {f"adapter_{key}": adapter[key] for key in _ADAPTER_KEYS} | {"adapter_bias": adapter["use_bias"]}
    elif own["head"] == "per_task":
        model["scramble_pixels"] = read_json("config.json")["scramble_pixels"]
    return values | {"model": model, "method_args": own["method_args"]}


def memory_from_1(memory: dict[str, Tensor], head: str) -> dict[str, Tensor]:
    """A head's memory lay among the rule's, under the keys that name no layer."""
    prefix = "" if head == "per_task" else HEAD_MEMORY
    return {prefix + key if key.startswith("/") else key: tensor for key, tensor in memory.items()}
