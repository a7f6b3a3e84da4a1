"""Every method as plain data, so that listing methods and checking recipes need no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hf_nullspace.errors import unknown

DEFAULT_METHOD = "soft_nullspace"
DEFAULT_CHECKPOINT = "google/siglip-base-patch16-224"


@dataclass(frozen=True)
class MethodInfo:
    name: str
    description: str
    path: str
    """`module:class`, within `hf_nullspace.methods`."""
    trains: bool = True
    """False for a method that leaves the weights as they are."""
    joint: bool = False
    """True for a method that a benchmark gives all its tasks at once."""
    scores_by_text: bool = True
    """Such a method needs a text tower, and can score classes that it has not learned."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Model and training settings in which it differs from the package's defaults."""


METHODS = {
    info.name: info
    for info in (
        MethodInfo(
            "soft_nullspace",
            "Soft null-space projection with a Gaussian head, and a guard against harmful updates",
            "soft_nullspace:SoftNullSpace",
            scores_by_text=False,
            defaults={"adapter_towers": ["vision"], "adapter_bias": False, "num_train_epochs": 2, "min_crop_area": 1},
        ),
        MethodInfo("dmnsp", "Projects adapter gradients through the null spaces of all vision layers", "dmnsp:DMNSP"),
        MethodInfo("gpcns", "Projects updates into the common null space of earlier tasks' gradients", "gpcns:GPCNS"),
        MethodInfo("finetune", "Trains on each task in turn, with no protection", "base:Method"),
        MethodInfo("multitask", "Trains on all tasks at once: the upper bound", "base:Method", joint=True),
        MethodInfo("zero_shot", "Scores class names with the untrained model", "base:Method", trains=False),
    )
}


def method_info(name: str) -> MethodInfo:
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    return METHODS[name]
