"""Teach CLIP-like models new classes without old images and without forgetting.

Names load on first use, so that the command line starts without torch.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_nullspace.backbones.bottleneck import NullSpaceAdapterConfig
    from hf_nullspace.classifier.classifier import ContinualClassifier
    from hf_nullspace.classifier.onnx.runner import OnnxClassifier
    from hf_nullspace.classifier.storage import undo_last_change
    from hf_nullspace.data.splits import split_tasks
    from hf_nullspace.errors import UsageError
    from hf_nullspace.registry import register_method
    from hf_nullspace.rules.base import Rule
    from hf_nullspace.training.callback import NullSpaceCallback
    from hf_nullspace.training.protect import protect
    from hf_nullspace.training.trainer import NullSpaceTrainer

__version__ = "0.2.0"
__all__ = [
    "METRIC_PATH",
    "ContinualClassifier",
    "NullSpaceAdapterConfig",
    "NullSpaceCallback",
    "NullSpaceTrainer",
    "OnnxClassifier",
    "Rule",
    "UsageError",
    "protect",
    "register_method",
    "split_tasks",
    "undo_last_change",
]

METRIC_PATH = str(Path(__file__).parent / "continual_accuracy")

_MODULES = {
    "ContinualClassifier": "classifier.classifier",
    "NullSpaceAdapterConfig": "backbones.bottleneck",
    "NullSpaceCallback": "training.callback",
    "NullSpaceTrainer": "training.trainer",
    "OnnxClassifier": "classifier.onnx.runner",
    "Rule": "rules.base",
    "UsageError": "errors",
    "register_method": "registry",
    "protect": "training.protect",
    "split_tasks": "data.splits",
    "undo_last_change": "classifier.storage",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
