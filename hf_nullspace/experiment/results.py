"""A run's `results.json` and `recipe.yaml`. docs/saved-files.md describes them."""

import json
import platform
import secrets
import sys
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

from hf_nullspace import __version__
from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.files import current, json_bytes, write_together
from hf_nullspace.metrics import summarize
from hf_nullspace.registry import method_info
from hf_nullspace.reporting.runs import RESULTS, RESULTS_VERSION
from hf_nullspace.runtime.distributed import rank, world_size
from hf_nullspace.settings import dump_yaml

_RECIPE, _RUN_ID = "recipe.yaml", ".nullspace-run-id"


@dataclass
class Results:
    """What a run has measured so far. The rest of `results.json` is derived from it."""

    config: dict[str, Any]
    defaults: dict[str, Any]
    tasks: list[list[str]]
    test_sizes: list[int]
    initial_accuracy: list[float | None] | None
    zero_shot: float | None
    initial_seconds: dict[str, float]
    accuracy_matrix: list[list[float | None]] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    """One record per row of the matrix."""

    @classmethod
    def resumed(cls, output_dir: Path, num_rows: int) -> Results:
        """The saved results, less any task whose model was not saved."""
        saved = read_results(output_dir)
        require(len(saved["history"]) >= num_rows, f"The model in {output_dir} has learned more than that run's tasks.")
        results = cls(**{name: saved[name] for name in cls.__dataclass_fields__})
        del results.accuracy_matrix[num_rows:], results.history[num_rows:]
        return results

    def write(self, output_dir: Path, device: torch.device) -> dict[str, Any]:
        parts = [self.initial_seconds, *(record["seconds"] for record in self.history)]
        kinds = ("total", "train", "compile", "eval", "memory")
        joint = method_info(self.config["method"]).joint
        saved = [record["saved_model_accuracy"] for record in self.history]
        content = {
            "format_version": RESULTS_VERSION,
            "method": self.config["method"],
            "metrics": summarize(self.accuracy_matrix, self.test_sizes, self.initial_accuracy, joint=joint),
            "saved_model_metrics": summarize(saved, self.test_sizes, self.initial_accuracy, joint=joint),
            **vars(self),
            "seconds": {kind: sum(part.get(kind, 0.0) for part in parts) for kind in kinds},
            "residuals": [record["residuals"] for record in self.history],
            "stored_images": self.history[-1]["stored_images"],
            "state_bytes": self.history[-1]["state_bytes"],
            "peak_memory_bytes": max(record["peak_memory_bytes"] for record in self.history),
            "world_size": world_size(),
            "environment": environment(device),
        }
        if rank() == 0:
            write_together(output_dir, {_RECIPE: dump_yaml(self.config).encode(), RESULTS: json_bytes(content)})
        return content


def holds_run(output_dir: Path) -> bool:
    return all(current(output_dir, name).is_file() for name in (_RECIPE, RESULTS))


def has_run_id(output_dir: Path) -> bool:
    return current(output_dir, _RUN_ID).is_file()


def run_id(output_dir: Path, resumed: bool) -> str:
    """The run's name for trackers. Its file also marks the folder as a run's, when their logs are all that it holds."""
    if not (resumed and has_run_id(output_dir)):
        write_together(output_dir, {_RUN_ID: secrets.token_hex(6).encode()})
    return current(output_dir, _RUN_ID).read_text(encoding="utf-8")


def read_results(output_dir: Path) -> dict[str, Any]:
    try:
        content = json.loads(current(output_dir, RESULTS).read_bytes())
    except ValueError as error:
        raise UsageError(f"{output_dir / RESULTS} is damaged: {first_line(error)}") from error
    require(
        isinstance(content, dict) and content.get("format_version") == RESULTS_VERSION,
        f"{output_dir / RESULTS} does not have format_version {RESULTS_VERSION}, which this hf-nullspace reads.",
    )
    return content


def peak_memory_bytes(device: torch.device) -> int:
    """The most that this process has held: on a GPU its tensors there, otherwise its resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    try:
        import resource
    except ImportError:  # as on Windows, whose peak psutil has
        memory = psutil.Process().memory_info()
        return getattr(memory, "peak_wset", memory.rss)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def environment(device: torch.device) -> dict[str, Any]:
    libraries = ("torch", "transformers", "peft", "accelerate", "datasets", "numpy", "pillow")
    return {
        "hf-nullspace": __version__,
        **{library: version(library) for library in libraries},
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cpu": torch.cpu.get_capabilities().get("cpu_name"),
        "threads": torch.get_num_threads(),
    }
