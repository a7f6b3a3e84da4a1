"""Methods and heads as plain data, so that listing them and checking recipes need no torch."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pkgutil import resolve_name
from typing import Any

from hf_nullspace.errors import UsageError, first_line, require, unknown

logger = logging.getLogger(__name__)

DEFAULT_METHOD = "nullspace_lora"
DEFAULT_CHECKPOINT = "google/siglip-base-patch16-224"
CONV_NETS = ("alexnet", "lenet", "resnet18")
ENTRY_POINTS = "hf_nullspace.methods"

PRETRAINED, CONV = "pretrained", "conv"
"""The two kinds of backbone."""

# The GPCNS paper's schedule on CIFAR-100.
_CONV_DEFAULTS: dict[str, Any] = {
    "adapter": "none",
    "head": "per_task",
    "optim": "sgd",
    "learning_rate": 0.01,
    "lr_scheduler_type": "constant",
    "warmup_steps": 0,
    "num_train_epochs": 200,
    "per_device_train_batch_size": 64,
    "validation_share": 0.05,
    "min_crop_area": 1,
}

_ADAPTER_DEFAULTS: dict[str, dict[str, Any]] = {
    "lora": {"adapter_bottleneck": 16, "adapter_scale": 1.0, "adapter_dropout": 0.0, "adapter_bias": False}
}

Defaults = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class HeadInfo:
    path: str
    """`.module:Class`, within `hf_nullspace.heads`."""
    needs_text: bool = True
    """It scores classes by their names, which takes a text tower."""
    scores_unseen: bool = False
    """It can score classes that it has not learned, which forward transfer needs."""
    extends_classes: bool = False
    """A class that it knows can gain images."""
    needs_task: bool = False
    """It is task-incremental: it must be told an image's task."""
    squashes_images: bool = False
    """It resizes straight to a square, where the checkpoint would crop the centre."""
    defaults: dict[str, Any] = field(default_factory=dict)


HEADS = {
    "text": HeadInfo(".text:TextHead", scores_unseen=True, extends_classes=True),
    "gaussian": HeadInfo(
        ".gaussian:GaussianHead", needs_text=False, extends_classes=True, defaults={"head_depth": 0.75}
    ),
    "per_task": HeadInfo(".per_task:PerTaskHead", needs_text=False, needs_task=True),
    "ranpac": HeadInfo(".ranpac:RanPAC", needs_text=False, extends_classes=True),
    "rapf": HeadInfo(".rapf:RAPF", scores_unseen=True),
    "clap4clip": HeadInfo(".clap4clip:CLAP4CLIP"),
    "proof": HeadInfo(".proof:PROOF", squashes_images=True),
}
_ANY_METHODS_HEADS = ("text", "gaussian")


@dataclass(frozen=True)
class Method:
    """A name for a rule, an adapter and a head, with their defaults."""

    name: str
    description: str
    rule: str | type = ".base:Rule"
    """A class, or `module:Class`, which loads only when it is used. A leading dot stands for this package's rules."""
    backbones: Defaults = field(default_factory=lambda: {PRETRAINED: {}, CONV: {}})
    """The kinds of backbone that it runs on, each with the settings in which it differs there from the defaults."""
    adapter: str = "bottleneck"
    head: str = "text"
    adapter_settings: dict[str, Any] = field(default_factory=dict)
    head_args: dict[str, Any] = field(default_factory=dict)
    """These two are the defaults that hold only with its own adapter, and with its own head."""
    joint: bool = False
    """True for a method that a benchmark gives all its tasks at once."""
    differs_by_task: bool = False
    """The network takes a pass of its own for each task, and so cannot score a task that is yet to come."""
    stores_images: bool = False
    """As pixels or as embeddings."""
    in_own_loop: bool = True
    """False for a method that `protect` and `NullSpaceTrainer` cannot run by themselves."""


def load_part(part: str | type, package: str) -> Any:
    if isinstance(part, str):
        try:
            return resolve_name(f"hf_nullspace.{package}{part}" if part.startswith(".") else part)
        except (ImportError, AttributeError) as error:
            raise UsageError(f"Cannot load {part}: {first_line(error)}") from error
    return part


def _on(kind: str, **settings: Any) -> Defaults:
    return {kind: settings}


def _gradients(**method_args: Any) -> Defaults:
    """On a conv net, the papers' final gradient is that of the last, short batch."""
    return {PRETRAINED: {"method_args": method_args}, CONV: {"method_args": {"samples": 14}}}


def _frozen(head: str, **settings: Any) -> dict[str, Any]:
    """The parts of a method that trains only a head of its own, on embeddings."""
    schedule = {"lr_scheduler_type": "constant", "warmup_steps": 0, "min_crop_area": 1} | settings
    return {"backbones": {PRETRAINED: schedule}, "adapter": "none", "head": head, "in_own_loop": False}


# The baselines of the DMNSP paper, whose memory grows as DMNSP's does.
_MATCHED = {"share": 0.01, "project": "both"}

METHODS = {
    info.name: info
    for info in (
        Method(
            "nullspace_lora",
            "LoRA in the null space of earlier tasks, with a Gaussian head and a guard against harmful updates",
            ".nullspace_lora:NullSpaceLoRA",
            _on(
                PRETRAINED,
                adapter_towers=["vision"],
                learning_rate=1e-3,
                num_train_epochs=3,
                per_device_train_batch_size=16,
                max_grad_norm=1,
                min_crop_area=0.6,
                method_args={
                    **{"input_softness": 3.0, "output_softness": 3.0, "directions": 64, "samples": 64},
                    **{"protect_text": False, "full_rate": False},
                },
            ),
            adapter="lora",
            head="gaussian",
            adapter_settings={"adapter_depth": 0.25, "adapter_max_rank": 64, "adapter_average": 0.3},
            head_args={
                **{"loss": "prototypes", "token_dropout": 0.3},
                **{"guard": True, "min_images": 40, "min_gain": 0.5, "max_harm": 1.0},
            },
        ),
        Method(
            "soft_nullspace",
            "Bottleneck adapters under a soft null-space projector, with the Gaussian head and the guard",
            ".soft_nullspace:SoftNullSpace",
            _on(PRETRAINED, adapter_towers=["vision"], adapter_bias=False, num_train_epochs=2, min_crop_area=1),
            head="gaussian",
            head_args={"loss": "all_classes", "guard": True, "min_images": 250},
        ),
        Method(
            "ranpac",
            "An adapter trained on the first task only, and ridge regression on random features of its embeddings",
            backbones=_on(
                PRETRAINED,
                adapter_towers=["vision"],
                optim="sgd",
                optim_args="momentum=0.9",
                learning_rate=0.01,
                weight_decay=5e-4,
                warmup_steps=0,
                num_train_epochs=20,
                per_device_train_batch_size=48,
            ),
            head="ranpac",
            in_own_loop=False,
        ),
        Method(
            "dmnsp",
            "Projects adapter gradients through the null spaces of all vision layers",
            ".dmnsp:DMNSP",
            _on(PRETRAINED),
        ),
        Method(
            "moe4adapters",
            "Two adapters in each layer, mixed by a router, with no protection",
            backbones=_on(PRETRAINED, adapter_experts=2, num_train_epochs=1),
            in_own_loop=False,
        ),
        Method(
            "moe4adapters+dmnsp",
            "Those experts, under DMNSP's projection",
            ".dmnsp:DMNSP",
            _on(PRETRAINED, adapter_experts=2, num_train_epochs=1),
            in_own_loop=False,
        ),
        Method(
            "rapf",
            "One matrix on frozen embeddings, with old classes replayed from their Gaussians",
            **_frozen("rapf", prompt="a good photo of a {}.", num_train_epochs=15, per_device_train_batch_size=64),
        ),
        Method(
            "clap4clip",
            "Class vectors that attend to frozen embeddings and are sampled. Stores exemplars of old images",
            **_frozen(
                "clap4clip",
                optim="sgd",
                learning_rate=1.6e-3,
                lr_scheduler_type="cosine_with_min_lr",
                lr_scheduler_kwargs={"min_lr_rate": 1e-3},
                warmup_steps=0.3,
                num_train_epochs=5,
                per_device_train_batch_size=32,
            ),
            stores_images=True,
        ),
        Method(
            "proof",
            "A projection per task on frozen embeddings, fused by attention. Stores exemplars of old images",
            **_frozen(
                "proof",
                optim="sgd",
                optim_args="momentum=0.9",
                weight_decay=0.05,
                num_train_epochs=10,
                per_device_train_batch_size=64,
            ),
            stores_images=True,
        ),
        Method(
            "gpcns",
            "Projects updates into the common null space of earlier tasks' gradients",
            ".gpcns:GPCNS",
            _gradients(),
        ),
        Method(
            "gpm+gpcns",
            "Blocks the directions of earlier tasks' gradients and features",
            ".combinations:GPMWithGPCNS",
            _gradients(share=0.01),
        ),
        Method(
            "sgp+gpcns",
            "Damps the directions of earlier tasks' gradients and features, by their importance",
            ".combinations:SGPWithGPCNS",
            _gradients(share=0.01),
        ),
        Method(
            "trgp+gpcns",
            "GPCNS with TRGP's memory, and its rescaling of the weights for each task",
            ".combinations:TRGPWithGPCNS",
            _gradients(share=0.01, min_overlap=0),
            differs_by_task=True,
            in_own_loop=False,
        ),
        Method(
            "gpm",
            "Blocks the main directions of each layer's inputs on earlier tasks",
            ".gpm:GPM",
            _on(PRETRAINED, method_args=_MATCHED) | _on(CONV),
        ),
        Method(
            "sgp",
            "Damps the directions that GPM blocks, by their importance",
            ".gpm:SGP",
            _on(PRETRAINED, method_args={"share": 0.01}) | _on(CONV),
        ),
        Method(
            "trgp",
            "GPM, and each task rescales the blocked part of the weights for itself",
            ".trgp:TRGP",
            _on(PRETRAINED, method_args=_MATCHED | {"min_overlap": 0}) | _on(CONV),
            differs_by_task=True,
            in_own_loop=False,
        ),
        Method("cgp", "GPM, with directions taken class by class", ".cgp:CGP", _on(CONV), in_own_loop=False),
        Method(
            "adam_nscl",
            "Projects Adam's steps into the null space of all earlier inputs",
            ".adam_nscl:AdamNSCL",
            _on(PRETRAINED, method_args={"normalize": False})
            | _on(
                CONV,
                optim="adamw_torch_fused",
                learning_rate=1e-3,
                method_args={"first_rate": 0.1, "later_rate": 0.05, "norm_rate": 0.5, "l2": 5e-5},
            ),
        ),
        Method("owm", "Narrows a projector by the mean input of every step", ".owm:OWM"),
        Method(
            "fs_dgpm",
            "GPM with replay, seeking weights where the loss is flat. Stores old images",
            ".fs_dgpm:FSDGPM",
            _on(CONV, optim_args="momentum=0.9", max_grad_norm=2, num_train_epochs=50),
            stores_images=True,
            in_own_loop=False,
        ),
        Method(
            "agem",
            "Keeps each gradient from opposing that of earlier tasks. Stores old images",
            ".replay:AGEM",
            _on(CONV),
            stores_images=True,
            in_own_loop=False,
        ),
        Method(
            "er_res",
            "Replays a reservoir of earlier examples. Stores old images",
            ".replay:ERRes",
            _on(CONV),
            stores_images=True,
            in_own_loop=False,
        ),
        Method("finetune", "Trains on each task in turn, with no protection"),
        Method("multitask", "Trains on all tasks at once: the upper bound", joint=True),
        Method(
            "zero_shot",
            "Scores class names with the untrained model",
            backbones=_on(PRETRAINED),
            adapter="none",
            in_own_loop=False,
        ),
    )
}


def register_method(name: str, rule: str | type, description: str = "", **parts: Any) -> Method:
    """Make a method of your own known by name, to the commands and to Python.

    Args:
        rule: A subclass of `Rule`, or `package.module:Class`, which keeps `hf-nullspace list` free of torch.
        parts: Other fields of `Method`, such as `adapter`, `head` and `backbones`.
    """
    method = Method(name, description or name, rule, **parts)
    require(METHODS.setdefault(name, method) == method, f"There is a method named {name!r} already.")
    return method


@cache
def _load_plugins() -> None:
    """An entry point names a module that calls `register_method`."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:  # one broken package must not stop every command
            logger.warning("The plug-in %s cannot be loaded: %s", entry.name, first_line(error))


def all_methods() -> dict[str, Method]:
    _load_plugins()
    return METHODS


def method_info(name: str) -> Method:
    if name not in METHODS and name not in all_methods():
        raise unknown("method", name, METHODS)
    return METHODS[name]


def backbone_kind(model_name_or_path: object) -> str:
    return CONV if model_name_or_path in CONV_NETS else PRETRAINED


def with_defaults(name: str, model_name_or_path: object, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, over the defaults of the method, its adapter and its head. `method_args` merge key by key."""
    kind, method = backbone_kind(model_name_or_path), method_info(name)
    if kind not in method.backbones:
        fitting = ", ".join(other for other, info in METHODS.items() if kind in info.backbones)
        raise UsageError(f"{name} does not run on {model_name_or_path}. Set method to one of: {fitting}.")
    own: dict[str, Any] = {"adapter": method.adapter, "head": method.head} | {CONV: _CONV_DEFAULTS}.get(kind, {})
    adapter, head = (str(settings.get(part) or own[part]) for part in ("adapter", "head"))
    replaceable = own["head"] in _ANY_METHODS_HEADS
    if head not in (heads := _ANY_METHODS_HEADS if replaceable else [own["head"]]):
        raise unknown(f"head for {name} on {model_name_or_path}:", head, heads)
    require(adapter == own["adapter"] or own["adapter"] != "none", f"{name} on {model_name_or_path} trains no adapter.")
    defaults = own | _ADAPTER_DEFAULTS.get(adapter, {}) | HEADS[head].defaults | method.backbones[kind]
    defaults |= method.adapter_settings if adapter == method.adapter else {}
    method_args = defaults.get("method_args", {}) | (method.head_args if head == method.head else {})
    method_args |= settings.get("method_args") or {}
    return {**defaults, **settings, "adapter": adapter, "head": head, "method_args": method_args}
