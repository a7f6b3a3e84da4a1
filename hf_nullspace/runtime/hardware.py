"""The device and the number format that a classifier runs in."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env

from hf_nullspace.errors import first_line, require
from hf_nullspace.runtime.precision import has_fast_bf16

logger = logging.getLogger(__name__)

# Training on this many images, counting each epoch, wins a GPU's compile time back.
_REPAYS_COMPILING = 100_000


@dataclass(frozen=True)
class Hardware:
    """Fixed when a classifier is loaded."""

    device: torch.device
    dtype: torch.dtype

    KEYS = ("use_cpu", "bf16", "fp16")

    @classmethod
    def choose(cls, settings: Mapping[str, Any]) -> Hardware:
        use_cpu = settings.get("use_cpu") or parse_flag_from_env("ACCELERATE_USE_CPU")
        options = {"timeout": timedelta(seconds=settings["ddp_timeout"])} if "ddp_timeout" in settings else {}
        # Left to itself, accelerate would not see several processes on a machine that has only CPUs.
        state = PartialState(cpu=use_cpu or not torch.accelerator.is_available(), **options)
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

    def wants_compiling(self, settings: Mapping[str, Any], num_images: int) -> bool:
        """If the settings ask for it; or, if they leave it open, where it pays and this machine can do it."""
        if settings.get("torch_compile") is not None:
            return settings["torch_compile"]
        if settings.get("torch_compile_backend") or settings.get("torch_compile_mode"):
            return True
        pays = self.device.type == "cuda" and num_images * settings["num_train_epochs"] >= _REPAYS_COMPILING
        return pays and _can_compile(self.device)


@cache
def _can_compile(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=device))
    except RuntimeError as error:  # no C compiler, no Triton, or a GPU that is too old for it
        logger.warning("This machine cannot compile, so training is slower: %s", first_line(error))
        return False
    return True
