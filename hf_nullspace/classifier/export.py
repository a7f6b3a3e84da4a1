"""A stand-alone folder for `transformers.pipeline("image-classification", ..., trust_remote_code=True)`."""

import os
import shutil
from pathlib import Path

from hf_nullspace import backbones
from hf_nullspace.backbones.modeling_nullspace_classifier import NullSpaceClassifier, NullSpaceClassifierConfig
from hf_nullspace.backbones.standalone import standalone_model
from hf_nullspace.classifier.state import ModelState
from hf_nullspace.errors import require
from hf_nullspace.files import filling, is_vacant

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


def export_model(state: ModelState, folder: str | os.PathLike[str]) -> None:
    """Write the float32 vision tower with its adapter, the head and the image processor to a new or empty folder."""
    folder, manifest = Path(folder).expanduser(), state.manifest
    require(is_vacant(folder), f"{folder} is not empty. Export to a new folder; nothing in this one was touched.")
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
        manifest.preprocessing.processor().save_pretrained(scratch)
