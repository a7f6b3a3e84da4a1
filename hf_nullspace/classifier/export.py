"""Stand-alone folders, for `transformers.pipeline("image-classification")` or for ONNX Runtime."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from hf_nullspace import backbones
from hf_nullspace.backbones.modeling_nullspace_classifier import NullSpaceClassifier, NullSpaceClassifierConfig
from hf_nullspace.backbones.standalone import standalone_model
from hf_nullspace.classifier.onnx import require_installed
from hf_nullspace.classifier.state import ModelState
from hf_nullspace.data.images import ImageSource
from hf_nullspace.errors import require, unknown
from hf_nullspace.files import filling, is_vacant

if TYPE_CHECKING:
    from hf_nullspace.classifier.onnx.export import ExportCheck

EXPORT_FORMATS = ("transformers", "onnx")
_PIPELINE = Path(backbones.__file__).with_name("pipeline_nullspace_classifier.py")


def exported_model(state: ModelState) -> NullSpaceClassifier:
    manifest = state.manifest
    instead = "AutoModel, after `import hf_nullspace.models`" if manifest.head.needs_task else "ContinualClassifier"
    require(
        not state.differs_by_task,
        f"This model takes a pass of its own for each task, so it has no export. Use {instead}.",
    )
    require(
        manifest.model.head == "gaussian" or state.shared.keys() <= {"map"},
        f"An export has a linear head, which this {manifest.method} model does not fit.",
    )
    require(len(manifest.classes) > 1, "A model needs two classes to be exported: a pipeline scores one by a sigmoid.")
    head = state.head | state.shared
    maps = [head.pop("map")] if "map" in head else []
    return standalone_model(manifest, state.config, state.weights, head, maps, manifest.classes)


def export(
    state: ModelState,
    folder: str | os.PathLike[str],
    format: str,
    int8: bool,
    check_images: Iterable[ImageSource] | ImageSource | None,
) -> ExportCheck | None:
    if format not in EXPORT_FORMATS:
        raise unknown("format", format, EXPORT_FORMATS)
    require(format == "onnx" or (not int8 and check_images is None), "int8 and check_images are for the format onnx.")
    folder = Path(folder).expanduser()
    require(is_vacant(folder), f"{folder} is not empty. Export to a new folder; nothing in this one was touched.")
    if format == "transformers":
        _export_for_pipeline(state, folder)
        return None
    require_installed("onnx", "onnx_ir", "onnxruntime", "onnxscript")
    from hf_nullspace.classifier.onnx.export import export_onnx

    return export_onnx(exported_model(state), state.manifest, folder, int8, check_images)


def _export_for_pipeline(state: ModelState, folder: Path) -> None:
    """The float32 vision tower with its adapter, the head and the image processor."""
    model = exported_model(state)
    NullSpaceClassifierConfig.register_for_auto_class()
    NullSpaceClassifier.register_for_auto_class("AutoModelForImageClassification")
    pipeline = {
        "impl": f"{_PIPELINE.stem}.NullSpacePipeline",
        "pt": ["AutoModelForImageClassification"],
        "type": "image",
    }
    model.config.custom_pipelines = {"image-classification": pipeline}
    with filling(folder) as scratch:
        shutil.copyfile(_PIPELINE, scratch / _PIPELINE.name)
        model.save_pretrained(scratch)
        state.manifest.preprocessing.processor().save_pretrained(scratch)
