"""`TrainingArguments` for one task of a classifier, with this package's defaults."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from transformers import TrainingArguments, integrations

from hf_nullspace.backbones.task import task_seed
from hf_nullspace.config import LearningSettings, LoopSettings, MachineSettings
from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.runtime.distributed import world_size
from hf_nullspace.runtime.hardware import Hardware
from hf_nullspace.settings import coerce, field_types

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


@cache
def training_types() -> dict[str, Any]:
    """The type of every training setting."""
    return field_types(TrainingArguments) | field_types(LearningSettings) | field_types(MachineSettings)


def check_training(values: Mapping[str, Any]) -> dict[str, Any]:
    """Training settings with their proper types."""
    values = coerce(values, training_types())
    for key in values.keys() & _FIXED:
        require(values[key] == _FIXED[key][0], f"{key}={values[key]!r} is not supported: {_FIXED[key][1]}.")
    require(not (values.get("bf16") and values.get("fp16")), "bf16 and fp16 are both true; choose one.")
    return values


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
    # A task of less than one batch would have no step left.
    settings["dataloader_drop_last"] &= num_images >= settings["per_device_train_batch_size"] * world_size()
    if settings["warmup_steps"] is None:
        per_epoch = math.ceil(num_images / (settings["per_device_train_batch_size"] * parts))
        steps = settings["max_steps"] if settings["max_steps"] > 0 else per_epoch * settings["num_train_epochs"]
        settings["warmup_steps"] = min(math.ceil(steps / 5), 30)
    return settings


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
        if not key.startswith(("torch_compile", "feature_cache", "per_device_eval", *vars(LoopSettings())))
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
