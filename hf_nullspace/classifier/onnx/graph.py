"""An exported classifier as an ONNX graph, from uint8 pixels to the head's answers."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from hf_nullspace.backbones.modeling_nullspace_classifier import NullSpaceClassifier
from hf_nullspace.backbones.speedups import ProbePooling
from hf_nullspace.data.preprocessing import Preprocessing
from hf_nullspace.errors import UsageError, first_line

_OPSET = 20  # the first with GELU


class FromPixels(nn.Module):
    """Takes over `model`, and gives its outputs by name."""

    def __init__(self, model: NullSpaceClassifier, preprocessing: Preprocessing) -> None:
        super().__init__()
        if model.tower.config.model_type == "siglip_vision_model":
            model.tower.head = ProbePooling(model.tower.head)
        self.model, self.preprocessing = model, preprocessing
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        z_BD = self.model.features(self.preprocessing(pixels))
        return {**self.model.answer(z_BD), "features": z_BD}


def traced(module: FromPixels) -> ir.Model:
    # A batch of one would be taken for the only size.
    pixels = torch.zeros(2, *module.preprocessing.size, 3, dtype=torch.uint8)
    try:
        with _quiet():
            program = torch.onnx.export(
                module,
                (pixels,),
                output_names=list(module(pixels)),
                dynamic_shapes=[{0: "batch"}],
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UsageError(f"This backbone cannot be put into ONNX: {first_line(error.__cause__ or error)}") from error
    assert program is not None
    # Each node has the traceback that made it, with this machine's paths.
    return ClearMetadataAndDocStringPass()(program.model).model


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and of operators that no model here has."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
