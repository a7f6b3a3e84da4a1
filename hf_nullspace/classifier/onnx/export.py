"""Writing an ONNX export, which is kept only if it answers as the float32 model does."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from PIL import Image
from torch import Tensor

from hf_nullspace.backbones.modeling_nullspace_classifier import NullSpaceClassifier
from hf_nullspace.classifier.onnx import GRAPH, SETTINGS
from hf_nullspace.classifier.onnx.graph import FromPixels, traced
from hf_nullspace.classifier.onnx.int8 import quantize
from hf_nullspace.classifier.onnx.runner import OnnxClassifier, OnnxSettings
from hf_nullspace.classifier.state import Manifest
from hf_nullspace.data.cache import decode_fitted
from hf_nullspace.data.fitting import unreadable_message
from hf_nullspace.data.images import ImageSource, describe, each_image
from hf_nullspace.data.walk import images_among
from hf_nullspace.errors import require
from hf_nullspace.files import filling, json_bytes
from hf_nullspace.runtime.progress import progress_bar

_LEAST_COSINE = {"float32": 0.9999, "int8": 0.99}
# The share of right answers that an export may be expected to lose, and the images' worth that is put down to chance.
_MAX_LOSS, _CHANCE = 0.005, 1


@dataclass(frozen=True)
class ExportCheck:
    """How an export compares with the float32 model. Printing it gives the sentence of the `export` command."""

    num_images: int
    generated: bool
    """True if no images were given, so that the export was tried on generated patterns."""
    cosine: float
    """The mean cosine between the two models' features."""
    changed: int
    """The images whose best class differs."""
    lost: float
    """How many of those the export is expected to get wrong, if the float32 model's scores are the odds."""

    def __str__(self) -> str:
        kind = "generated patterns" if self.generated else "images"
        labels = "" if self.generated else f", and the best class differs for {self.changed:,}"
        return (
            f"On {self.num_images:,} {kind}, the features have a mean cosine of {self.cosine:.4f} "
            f"with the float32 model's{labels}."
        )


def export_onnx(
    classifier: NullSpaceClassifier,
    manifest: Manifest,
    folder: Path,
    int8: bool,
    check_images: Iterable[ImageSource] | ImageSource | None,
) -> ExportCheck:
    sources = _patterns() if check_images is None else list(images_among(each_image(check_images)))
    require(sources, "There is no image among check_images.")
    pixels_BHWC, faults = decode_fitted(sources, manifest.preprocessing)
    require(not faults, unreadable_message([f"{describe(sources[i], i)}: {why}" for i, why in faults.items()]))

    module = FromPixels(classifier, manifest.preprocessing)
    model = traced(module)
    require(not int8 or quantize(model.graph), "This backbone has no wide linear layers for int8 to speed up.")
    settings = OnnxSettings(manifest.classes, manifest.tasks, manifest.preprocessing, int8)
    with filling(folder) as scratch:
        ir.save(model, scratch / GRAPH, external_data=f"{GRAPH}.data")
        (scratch / SETTINGS).write_bytes(json_bytes(asdict(settings)))
        check = _compare(module, OnnxClassifier(scratch), pixels_BHWC, generated=check_images is None)
        close = check.cosine >= _LEAST_COSINE["int8" if int8 else "float32"]
        # A pattern is of no class, so that rounding may well change its best one.
        same = (check.generated and int8) or check.lost <= _MAX_LOSS * check.num_images + _CHANCE * int8
        advice = " Export it without int8." if int8 else ""
        require(close and same, f"The export is too far from the model, and was not written. {check}{advice}")
    return check


def _compare(module: FromPixels, export: OnnxClassifier, pixels_BHWC: Tensor, generated: bool) -> ExportCheck:
    cosines, losses = [], []
    for part_BHWC in progress_bar(pixels_BHWC.split(8), "Checking", unit="batch"):
        wanted = module(part_BHWC)
        answers = export.run(part_BHWC.numpy())
        cosines.append(torch.cosine_similarity(wanted["features"], torch.from_numpy(answers["features"])))
        scores_BC, best_B1 = wanted["logits"].softmax(1), torch.from_numpy(answers["logits"]).argmax(1, keepdim=True)
        losses.append(scores_BC.amax(1) - scores_BC.gather(1, best_B1)[:, 0])
    lost_N = torch.cat(losses)
    return ExportCheck(
        len(lost_N), generated, torch.cat(cosines).mean().item(), int(lost_N.count_nonzero()), lost_N.sum().item()
    )


def _patterns() -> list[ImageSource]:
    """Blots of colour, from coarse to fine."""
    rng = np.random.default_rng(0)
    return [Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)) for side in (2, 3, 4, 6, 8, 12, 16, 32)]
