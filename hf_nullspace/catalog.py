"""Every method as plain data, so that listing methods and checking recipes need no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hf_nullspace.errors import UsageError, require, unknown

DEFAULT_METHOD = "soft_nullspace"
DEFAULT_CHECKPOINT = "google/siglip-base-patch16-224"
CONV_NETS = ("alexnet", "lenet", "resnet18")

PRETRAINED, CONV = "pretrained", "conv"
"""The two kinds of backbone."""

# The GPCNS paper's schedule on CIFAR-100.
_CONV_DEFAULTS: dict[str, Any] = {
    "optim": "sgd",
    "learning_rate": 0.01,
    "lr_scheduler_type": "constant",
    "warmup_steps": 0,
    "num_train_epochs": 200,
    "per_device_train_batch_size": 64,
    "validation_share": 0.05,
    "min_crop_area": 1,
}

Defaults = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class MethodInfo:
    name: str
    description: str
    path: str
    """`module:class`, within `hf_nullspace.methods`."""
    backbones: Defaults = field(default_factory=lambda: {PRETRAINED: {}, CONV: {}})
    """The kinds of backbone that it runs on, each with the settings in which it differs there from the defaults."""
    trains: bool = True
    """False for a method that leaves the weights as they are."""
    joint: bool = False
    """True for a method that a benchmark gives all its tasks at once."""
    scores_by_text: bool = True
    """On a pretrained backbone, such a method needs a text tower."""
    scores_unseen: bool = True
    """With a text tower, it can score classes that it has not learned, which forward transfer needs."""
    stores_images: bool = False
    """As pixels or as embeddings."""
    on_features: bool = False
    """True for a method that leaves the backbone's adapters untrained, and trains a model of its own on embeddings."""
    squashes_images: bool = False
    """It resizes straight to a square, where the checkpoint would crop the centre."""
    in_own_loop: bool = True
    """False for a method that `protect` and `NullSpaceTrainer` cannot run by themselves."""


def _on(kind: str, **settings: Any) -> Defaults:
    return {kind: settings}


def _gradients(**method_args: Any) -> Defaults:
    """On a conv net, the papers' final gradient is that of the last, short batch."""
    return {PRETRAINED: {"method_args": method_args}, CONV: {"method_args": {"samples": 14}}}


def _frozen(**settings: Any) -> Defaults:
    """Every model has an adapter. Here it is the smallest, and stays zero."""
    adapter = {"adapter_towers": ["vision"], "adapter_layers": [0], "adapter_bottleneck": 1}
    return {PRETRAINED: adapter | {"lr_scheduler_type": "constant", "warmup_steps": 0, "min_crop_area": 1} | settings}


# The baselines of the DMNSP paper, whose memory grows as DMNSP's does.
_MATCHED = {"share": 0.01, "project": "both"}

METHODS = {
    info.name: info
    for info in (
        MethodInfo(
            "soft_nullspace",
            "Soft null-space projection with a Gaussian head, and a guard against harmful updates",
            "soft_nullspace:SoftNullSpace",
            _on(
                PRETRAINED,
                adapter_towers=["vision"],
                adapter_bias=False,
                head_depth=0.75,
                num_train_epochs=2,
                min_crop_area=1,
            ),
            scores_by_text=False,
            scores_unseen=False,
        ),
        MethodInfo(
            "dmnsp",
            "Projects adapter gradients through the null spaces of all vision layers",
            "dmnsp:DMNSP",
            _on(PRETRAINED),
        ),
        MethodInfo(
            "moe4adapters",
            "Two adapters in each layer, mixed by a router, with no protection",
            "base:Method",
            _on(PRETRAINED, adapter_experts=2, num_train_epochs=1),
            in_own_loop=False,
        ),
        MethodInfo(
            "moe4adapters+dmnsp",
            "Those experts, under DMNSP's projection",
            "dmnsp:DMNSP",
            _on(PRETRAINED, adapter_experts=2, num_train_epochs=1),
            in_own_loop=False,
        ),
        MethodInfo(
            "rapf",
            "One matrix on frozen embeddings, with old classes replayed from their Gaussians",
            "rapf:RAPF",
            _frozen(prompt="a good photo of a {}.", num_train_epochs=15, per_device_train_batch_size=64),
            on_features=True,
            in_own_loop=False,
        ),
        MethodInfo(
            "clap4clip",
            "Class vectors that attend to frozen embeddings and are sampled. Stores exemplars of old images",
            "clap4clip:CLAP4CLIP",
            _frozen(
                optim="sgd",
                learning_rate=1.6e-3,
                lr_scheduler_type="cosine_with_min_lr",
                lr_scheduler_kwargs={"min_lr_rate": 1e-3},
                warmup_steps=0.3,
                num_train_epochs=5,
                per_device_train_batch_size=32,
            ),
            scores_unseen=False,
            stores_images=True,
            on_features=True,
            in_own_loop=False,
        ),
        MethodInfo(
            "proof",
            "A projection per task on frozen embeddings, fused by attention. Stores exemplars of old images",
            "proof:PROOF",
            _frozen(
                optim="sgd",
                optim_args="momentum=0.9",
                weight_decay=0.05,
                num_train_epochs=10,
                per_device_train_batch_size=64,
            ),
            scores_unseen=False,
            stores_images=True,
            on_features=True,
            squashes_images=True,
            in_own_loop=False,
        ),
        MethodInfo(
            "gpcns",
            "Projects updates into the common null space of earlier tasks' gradients",
            "gpcns:GPCNS",
            _gradients(),
        ),
        MethodInfo(
            "gpm+gpcns",
            "Blocks the directions of earlier tasks' gradients and features",
            "combinations:GPMWithGPCNS",
            _gradients(share=0.01),
        ),
        MethodInfo(
            "sgp+gpcns",
            "Damps the directions of earlier tasks' gradients and features, by their importance",
            "combinations:SGPWithGPCNS",
            _gradients(share=0.01),
        ),
        MethodInfo(
            "trgp+gpcns",
            "GPCNS with TRGP's memory, and its rescaling of the weights for each task",
            "combinations:TRGPWithGPCNS",
            _gradients(share=0.01, min_overlap=0),
            scores_unseen=False,
            in_own_loop=False,
        ),
        MethodInfo(
            "gpm",
            "Blocks the main directions of each layer's inputs on earlier tasks",
            "gpm:GPM",
            _on(PRETRAINED, method_args=_MATCHED) | _on(CONV),
        ),
        MethodInfo(
            "sgp",
            "Damps the directions that GPM blocks, by their importance",
            "gpm:SGP",
            _on(PRETRAINED, method_args={"share": 0.01}) | _on(CONV),
        ),
        MethodInfo(
            "trgp",
            "GPM, and each task rescales the blocked part of the weights for itself",
            "trgp:TRGP",
            _on(PRETRAINED, method_args=_MATCHED | {"min_overlap": 0}) | _on(CONV),
            scores_unseen=False,
            in_own_loop=False,
        ),
        MethodInfo("cgp", "GPM, with directions taken class by class", "cgp:CGP", _on(CONV), in_own_loop=False),
        MethodInfo(
            "adam_nscl",
            "Projects Adam's steps into the null space of all earlier inputs",
            "adam_nscl:AdamNSCL",
            _on(PRETRAINED, method_args={"normalize": False})
            | _on(
                CONV,
                optim="adamw_torch_fused",
                learning_rate=1e-3,
                method_args={"first_rate": 0.1, "later_rate": 0.05, "norm_rate": 0.5, "l2": 5e-5},
            ),
        ),
        MethodInfo("owm", "Narrows a projector by the mean input of every step", "owm:OWM"),
        MethodInfo(
            "fs_dgpm",
            "GPM with replay, seeking weights where the loss is flat. Stores old images",
            "fs_dgpm:FSDGPM",
            _on(CONV, optim_args="momentum=0.9", max_grad_norm=2, num_train_epochs=50),
            stores_images=True,
            in_own_loop=False,
        ),
        MethodInfo(
            "agem",
            "Keeps each gradient from opposing that of earlier tasks. Stores old images",
            "replay:AGEM",
            _on(CONV),
            stores_images=True,
            in_own_loop=False,
        ),
        MethodInfo(
            "er_res",
            "Replays a reservoir of earlier examples. Stores old images",
            "replay:ERRes",
            _on(CONV),
            stores_images=True,
            in_own_loop=False,
        ),
        MethodInfo("finetune", "Trains on each task in turn, with no protection", "base:Method"),
        MethodInfo("multitask", "Trains on all tasks at once: the upper bound", "base:Method", joint=True),
        MethodInfo(
            "zero_shot", "Scores class names with the untrained model", "base:Method", _on(PRETRAINED), trains=False
        ),
    )
}


def method_info(name: str) -> MethodInfo:
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    return METHODS[name]


def backbone_kind(model_name_or_path: object) -> str:
    return CONV if model_name_or_path in CONV_NETS else PRETRAINED


def with_defaults(method: str, model_name_or_path: object, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, over the method's defaults for this backbone. `method_args` merge key by key."""
    kind, backbones = backbone_kind(model_name_or_path), method_info(method).backbones
    if kind not in backbones:
        fitting = ", ".join(name for name, info in METHODS.items() if kind in info.backbones)
        raise UsageError(f"{method} does not run on {model_name_or_path}. Set method to one of: {fitting}.")
    defaults = {**(_CONV_DEFAULTS if kind == CONV else {}), **backbones[kind]}
    method_args = {**defaults.get("method_args", {}), **(settings.get("method_args") or {})}
    return {**defaults, **settings, "method_args": method_args}


def require_head_depth(method: str, depth: float) -> None:
    require(0 <= depth < 1, f"head_depth={depth} is outside [0, 1). It is a share of the tower's layers.")
    require(not (depth and method_info(method).scores_by_text), f"{method} has no use for head_depth.")
