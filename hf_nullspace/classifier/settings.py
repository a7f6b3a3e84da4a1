"""A classifier's settings: those of its model, and `TrainingArguments` with this package's defaults."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from transformers import TrainingArguments, integrations

from hf_nullspace.catalog import CONV_NETS, DEFAULT_METHOD, method_info, require_head_depth
from hf_nullspace.classifier.state import ModelState
from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.models.adapter import TOWERS, NullSpaceAdapterConfig
from hf_nullspace.models.checkpoint import Checkpoint
from hf_nullspace.models.conv_net import ConvNetConfig
from hf_nullspace.runtime.distributed import world_size
from hf_nullspace.runtime.precision import has_fast_bf16
from hf_nullspace.settings import coerce, field_types

# The training settings that `TrainingArguments` does not have.
_OWN_DEFAULTS: dict[str, Any] = {
    "min_crop_area": 0.9,
    "validation_share": 0.0,
    "patience": 6,
    "lr_factor": 2.0,
    "min_learning_rate": 1e-5,
}
LEARNING_DEFAULTS: dict[str, Any] = {
    **_OWN_DEFAULTS,
    "learning_rate": 1e-3,
    "num_train_epochs": 4.0,
    "max_steps": -1,
    "per_device_train_batch_size": None,
    "gradient_accumulation_steps": 1,
    "dataloader_drop_last": False,
    "lr_scheduler_type": "cosine",
    "lr_scheduler_kwargs": None,
    "warmup_steps": None,
    "optim": "adamw_torch_fused",
    "optim_args": None,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.0,
    "max_grad_norm": 0.0,
    "label_smoothing_factor": 0.0,
    "seed": 32,
    "data_seed": None,
}
"""The settings that decide what is learned, with the DMNSP paper's values, or None where `suit_to_data` chooses.
A saved model keeps these."""

_LOOP_DEFAULTS: dict[str, Any] = {
    "logging_steps": 10,
    "logging_nan_inf_filter": False,
    "ddp_find_unused_parameters": False,
    "ddp_broadcast_buffers": False,
}

# `TrainingArguments` fields that can take one value only, and why.
_FIXED: dict[str, tuple[Any, str]] = {
    "save_strategy": ("no", "the model is saved after each task"),
    "resume_from_checkpoint": (None, "a run resumes by itself after its last finished task"),
    "enable_jit_checkpoint": (False, "the model is saved after each task"),
    "eval_strategy": ("no", "the model is evaluated after each task"),
    "eval_on_start": (False, "the model is evaluated after each task"),
    "load_best_model_at_end": (False, "the model is evaluated after each task"),
    "push_to_hub": (False, "upload the model afterwards, with `push`"),
    "remove_unused_columns": (False, "batches are built from the image cache"),
    "dataloader_pin_memory": (False, "batches are built on the device"),
    "train_sampling_strategy": ("random", "batches are built from the image cache"),
    "ddp_backend": (None, "accelerate picks it for the device when the model is loaded"),
    "deepspeed": (None, "projection needs each weight whole in every process"),
    "fsdp": (None, "projection needs each weight whole in every process"),
    "parallelism_config": (None, "projection needs each weight whole in every process"),
}
_AT_LEAST = {
    **dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"], 1),
    **dict.fromkeys(["learning_rate", "num_train_epochs", "weight_decay", "adam_epsilon", "seed", "data_seed"], 0),
    **{"patience": 1, "lr_factor": 1, "min_learning_rate": 0},
}


@dataclass(frozen=True)
class ModelSettings:
    """Fixed when a model starts."""

    prompt: str = "a bad photo of a {}."
    adapter_towers: list[str] = field(default_factory=lambda: list(TOWERS))
    adapter_layers: list[int] | None = None
    adapter_bottleneck: int = NullSpaceAdapterConfig.bottleneck
    adapter_dropout: float = NullSpaceAdapterConfig.dropout
    adapter_bias: bool = NullSpaceAdapterConfig.use_bias
    adapter_experts: int = NullSpaceAdapterConfig.experts
    adapter_top_k: int = NullSpaceAdapterConfig.top_k
    scramble_pixels: bool = False
    head_depth: float = 0.0

    def __post_init__(self) -> None:
        require("{}" in self.prompt, f"prompt={self.prompt!r} has no {{}} for the class name.")
        self.adapter()

    def adapter(self) -> NullSpaceAdapterConfig:
        return NullSpaceAdapterConfig(
            towers=self.adapter_towers,
            layers=self.adapter_layers,
            bottleneck=self.adapter_bottleneck,
            dropout=self.adapter_dropout,
            use_bias=self.adapter_bias,
            experts=self.adapter_experts,
            top_k=self.adapter_top_k,
        )

    def network(self, base: Checkpoint, method: str) -> NullSpaceAdapterConfig | ConvNetConfig:
        """The config of what trains on this base. Settings for the other kind of base are refused."""
        require_head_depth(method, self.head_depth)
        if not base.is_conv:
            require(not self.scramble_pixels, f"scramble_pixels is for the conv nets: {', '.join(CONV_NETS)}.")
            return self.adapter()
        plain = vars(ModelSettings(scramble_pixels=self.scramble_pixels))
        misplaced = [key for key, value in vars(self).items() if value != plain[key]]
        require(not misplaced, f"{base.name_or_path} has no adapters or prompts. Leave out {', '.join(misplaced)}.")
        return ConvNetConfig(base.model_type, scramble_pixels=self.scramble_pixels)

    @classmethod
    def of(cls, state: ModelState) -> "ModelSettings":
        manifest, config = state.manifest, state.config
        if isinstance(config, ConvNetConfig):
            return cls(scramble_pixels=config.scramble_pixels)
        sizes = (config.bottleneck, config.dropout, config.use_bias, config.experts, config.top_k)
        return cls(manifest.prompt, config.towers, config.layers, *sizes, head_depth=manifest.head_depth)


def require_fitting_base(method: str, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
    """`settings` are the method's and the training settings."""
    if not checkpoint.is_conv:
        require(
            checkpoint.has_text or not method_info(method).scores_by_text,
            f"{method} scores classes by their names, and {checkpoint.name_or_path} has no text tower. "
            f"Use {DEFAULT_METHOD}, or a CLIP or SigLIP checkpoint.",
        )
        return
    for key, value in settings.items():
        is_count = key.endswith("samples") or key == "per_device_train_batch_size"
        require(not (is_count and value == 1), f"{key}=1 is too few for a conv net, which normalises over its batch.")
    unused = [key for key in ("torch_compile", "activation_checkpointing") if settings.get(key)]
    require(not unused, f"{', '.join(unused)} is not supported on a conv net.")


def training_types() -> dict[str, Any]:
    """The type of every training setting. Left at None, some suit themselves to the job."""
    types = field_types(TrainingArguments) | {key: type(value) for key, value in _OWN_DEFAULTS.items()}
    types["feature_cache"] = bool
    optional = ("bf16", "torch_compile", "per_device_train_batch_size", "warmup_steps")
    return types | {key: types[key] | None for key in optional}


def check_training(values: Mapping[str, Any]) -> dict[str, Any]:
    """Training settings with their proper types."""
    values = coerce(values, training_types())
    for key, value in values.items():
        if key in _FIXED:
            require(value == _FIXED[key][0], f"{key}={value!r} is not supported: {_FIXED[key][1]}.")
        if key in _AT_LEAST and value is not None:
            require(value >= _AT_LEAST[key], f"{key}={value} must be at least {_AT_LEAST[key]}.")
    require(0 < values.get("min_crop_area", 1) <= 1, f"min_crop_area={values.get('min_crop_area')} is outside (0, 1].")
    share = values.get("validation_share", 0)
    require(0 <= share < 1, f"validation_share={share} is outside [0, 1); for 5% write 0.05.")
    require(not (values.get("bf16") and values.get("fp16")), "bf16 and fp16 are both true; choose one.")
    return values


@dataclass(frozen=True)
class Hardware:
    """Where a classifier runs, and in which number format. Fixed when it is loaded."""

    device: torch.device
    dtype: torch.dtype

    KEYS = ("use_cpu", "bf16", "fp16")

    @classmethod
    def choose(cls, settings: Mapping[str, Any]) -> "Hardware":
        use_cpu = settings.get("use_cpu") or parse_flag_from_env("ACCELERATE_USE_CPU")
        # Left to itself, accelerate would not see several processes on a machine that has only CPUs.
        state = PartialState(cpu=use_cpu or not torch.accelerator.is_available())
        device = torch.device("cpu") if use_cpu else state.device
        bf16, fp16 = settings.get("bf16"), settings.get("fp16")
        if bf16 is None and not fp16:
            # `accelerate launch` says "no" when nothing was asked for, so only its other values are a choice.
            launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
            fp16 = launched == "fp16" and fp16 is None
            bf16 = launched == "bf16" or has_fast_bf16(device)
        require(not fp16 or device.type != "cpu", "fp16 needs a GPU. On a CPU, use bf16 or leave both out.")
        return cls(device, torch.float16 if fp16 else torch.bfloat16 if bf16 else torch.float32)

    def as_settings(self) -> dict[str, bool]:
        return {"bf16": self.dtype == torch.bfloat16, "fp16": self.dtype == torch.float16}

    def repays_compiling(self, images: float) -> bool:
        """Whether training on this many images, counting each epoch, is long enough to win the compile time back."""
        return self.device.type == "cuda" and images >= 100_000


def wants_compiling(settings: Mapping[str, Any], hardware: Hardware, num_images: int) -> bool:
    if settings.get("torch_compile") is not None:
        return settings["torch_compile"]
    named = settings.get("torch_compile_backend") or settings.get("torch_compile_mode")
    return bool(named) or hardware.repays_compiling(num_images * settings["num_train_epochs"])


def suit_to_data(settings: Mapping[str, Any], hardware: Hardware, num_images: int) -> dict[str, Any]:
    """Choose the batch size and the warm-up where they are left open. At the papers' sizes on a GPU, they are theirs.

    The global batch is a power of two that gives at least 32 steps an epoch, from 8 up to 128 on a GPU and 16 on a
    CPU, where larger ones are no faster. The warm-up is a fifth of the steps, and at most 30.
    """
    settings = dict(settings)
    parts = world_size() * settings["gradient_accumulation_steps"]
    if settings["per_device_train_batch_size"] is None:
        largest = 16 if hardware.device.type == "cpu" else 128
        batch = min(max(2 ** int(math.log2(max(num_images / 32, 1))), 8), largest)
        settings["per_device_train_batch_size"] = max(batch // parts, 1)
    if settings["warmup_steps"] is None:
        per_epoch = math.ceil(num_images / (settings["per_device_train_batch_size"] * parts))
        steps = settings["max_steps"] if settings["max_steps"] > 0 else per_epoch * settings["num_train_epochs"]
        settings["warmup_steps"] = min(math.ceil(steps / 5), 30)
    return settings


def task_seed(seed: int, task: int) -> int:
    return int(np.random.SeedSequence([seed, task]).generate_state(1)[0] >> 1)


def training_arguments(
    settings: Mapping[str, Any], hardware: Hardware, task: int = 0, num_images: int = 1
) -> TrainingArguments:
    """The arguments for one task. Its randomness depends on the seed and the task's index, and on nothing else."""
    values = (
        _LOOP_DEFAULTS
        | {key: value for key, (value, _) in _FIXED.items()}
        | suit_to_data(settings, hardware, num_images)
    )
    # The layers are compiled one by one, where `Trainer` would compile the model whole and again for each task.
    values = {
        key: value
        for key, value in values.items()
        if not key.startswith(("torch_compile", "feature_cache", *_OWN_DEFAULTS))
    }
    for key in ("seed", "data_seed"):
        if values[key] is not None:
            values[key] = task_seed(values[key], task)
    values |= hardware.as_settings() | {"use_cpu": hardware.device.type == "cpu"}
    try:
        arguments = TrainingArguments(**values)
        integrations.get_reporting_integration_callbacks(arguments.report_to)
    except (ValueError, TypeError, OSError) as error:
        raise UsageError(f"Bad training settings: {first_line(error)}") from error
    if hardware.dtype == torch.float32:
        arguments.mixed_precision = "no"  # whatever the launcher's environment says
    return arguments
