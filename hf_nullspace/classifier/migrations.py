"""Reading a model of an earlier format as one of the present format. Each function takes one step."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_nullspace.classifier.state import HEAD_MEMORY, Manifest
from hf_nullspace.heads.discriminant.memory import with_batches
from hf_nullspace.heads.discriminant.statistics import NO_TASK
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


def memory_from_1(memory: dict[str, Tensor], manifest: Manifest) -> dict[str, Tensor]:
    """A head's memory lay among the rule's, under the keys that name no layer. A Gaussian had one mean a class."""
    own = {key: tensor for key, tensor in memory.items() if key.startswith("/")}
    others = {key: tensor for key, tensor in memory.items() if key not in own}
    if manifest.model.head == "gaussian" and own:
        counts = Counter(name for task in manifest.tasks for name in task)
        pairs = zip(manifest.classes, manifest.class_tasks, strict=True)
        own = with_batches(own, torch.tensor([task if counts[name] == 1 else NO_TASK for name, task in pairs]))
    prefix = "" if manifest.model.head == "per_task" else HEAD_MEMORY
    return others | {prefix + key: tensor for key, tensor in own.items()}
