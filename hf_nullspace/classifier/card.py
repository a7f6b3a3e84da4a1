"""The generated part of a saved model's card. `notes.py` has the owner's part."""

import json
import re
from pathlib import Path
from string import Template
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from hf_nullspace.classifier.notes import METRIC_NAME
from hf_nullspace.classifier.state import Manifest
from hf_nullspace.files import shipped
from hf_nullspace.registry import method_info

_ADAPTER = {
    "network": "A head and any trained adapters on a frozen backbone, whose biases and licence carry over",
    "arguments": "top_k=3",
    "loading": "For `transformers.pipeline`, first make a stand-alone model with `hf-nullspace export`.\n"
    "`PeftModel.from_pretrained` loads the adapter alone. If it fails with `KeyError: 'NULLSPACE'`, first run "
    "`from hf_nullspace import NullSpaceAdapterConfig`.",
}
_CONV = {
    "network": "A convolutional network with one head for each task, trained from random weights",
    "arguments": "task=0",
    "loading": "After `import hf_nullspace.models`, it also loads through `AutoModelForImageClassification`.",
}
_CONV_LIMIT = "It must be told an image's task, and chooses only among that task's classes."
_TEXT_LIMIT = "Classes are scored by the text of their names, and the scores are not calibrated probabilities."
_GAUSSIAN_LIMIT = (
    "The scores are calibrated on the training images, so they are too sure on images unlike those. The model keeps "
    "each class's mean embedding, which for a class of one image is that image's embedding."
)


def public_dataset(name: str) -> str:
    """A dataset's name if it is public, and so also a `dataset.type` that the Hub takes. A folder's name is not."""
    return name if re.fullmatch(r"digits|[\w-]+/[\w.-]+", name, re.ASCII) else "local-data"


def render_card(manifest: Manifest, location: str) -> str:
    """No local path goes into it, and users' text only as JSON in code blocks, where none of it is markup."""
    base, method = manifest.base_model, method_info(manifest.method)
    measured = [(public_dataset(result.dataset), result) for result in manifest.results]
    results = [
        EvalResult("image-classification", name, name, "accuracy", result.accuracy, metric_name=METRIC_NAME)
        for name, result in measured
    ]
    metadata = ModelCardData(
        library_name="transformers" if manifest.head.needs_task else "peft",
        pipeline_tag="image-classification",
        tags=["hf-nullspace", "continual-learning", method.name],
        base_model=base.hub_id,
        base_model_relation="adapter" if base.hub_id else None,
        model_name=location if "/" in location else method.name,
        eval_results=results or None,
    )
    accuracies = [
        f"{result.accuracy:.2f}% on {result.num_images} images of {_quoted(name)}" for name, result in measured
    ]
    template = Template((shipped("model_cards") / "template.md").read_text(encoding="utf-8"))
    return template.substitute(
        metadata=metadata.to_yaml(),
        base_model=_quoted(base.hub_id or Path(base.name_or_path).name),
        method=method.name,
        method_description=method.description,
        num_classes=len(manifest.classes),
        stored_images=manifest.stored_images,
        tasks="\n".join(f"task {number}: {_quoted(names)}" for number, names in enumerate(manifest.tasks)),
        results="\n".join(accuracies) or "None was measured on this version of the model.",
        location=_quoted(location),
        **(_CONV if manifest.head.needs_task else _ADAPTER),
        score_limit=_CONV_LIMIT
        if manifest.head.needs_task
        else _TEXT_LIMIT
        if manifest.head.needs_text
        else _GAUSSIAN_LIMIT,
    )


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
