"""Predicting with an ONNX export, without torch. Nothing in its files is trusted."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import TypeAdapter, ValidationError

from hf_nullspace.classifier.onnx import GRAPH, SETTINGS, is_onnx_export, require_installed
from hf_nullspace.classifier.predictor import Predictor, Scored
from hf_nullspace.data.fitting import read_fitted
from hf_nullspace.data.images import ImageSource
from hf_nullspace.data.preprocessing import Preprocessing
from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.runtime.threads import wanted_threads


@dataclass(frozen=True)
class OnnxSettings:
    """All of an export that is not in its graph."""

    classes: list[str]
    tasks: list[list[str]]
    preprocessing: Preprocessing
    int8: bool
    format_version: Literal[1] = 1


class OnnxClassifier(Predictor):
    """The `predict` and `evaluate` of `ContinualClassifier`, for a folder that `export` wrote in the format `onnx`.

    Args:
        threads: How many images pass at once. The default is `OMP_NUM_THREADS`, or else the number of cores.
    """

    def __init__(self, folder: str | os.PathLike[str], threads: int | None = None) -> None:
        require(is_onnx_export(folder), f"{folder} is not an ONNX export: it has no {SETTINGS}.")
        require(threads is None or threads >= 1, f"threads={threads} must be at least 1.")
        require_installed("onnxruntime")
        import onnxruntime

        folder, self.threads = Path(folder).expanduser(), threads or wanted_threads()
        try:
            self.settings = TypeAdapter(OnnxSettings).validate_json((folder / SETTINGS).read_bytes())
        except ValidationError as error:
            fault = error.errors()[0]
            place = ": ".join([SETTINGS, *map(str, fault["loc"]), fault["msg"]])
            raise UsageError(f"{folder} is damaged, or is from a newer hf-nullspace. {place}") from error
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4  # its errors are raised as well
        try:
            # That fused kernel takes five times as long as the sum and the norm that it stands for.
            self._session = onnxruntime.InferenceSession(
                folder / GRAPH, options, ["CPUExecutionProvider"], disabled_optimizers=["SkipLayerNormFusion"]
            )
        except Exception as error:  # ONNX Runtime's errors share no narrower class
            raise UsageError(f"Cannot load {folder / GRAPH}: {first_line(error)}") from error
        shapes = {value.name: value.shape[1:] for value in self._session.get_inputs() + self._session.get_outputs()}
        wanted = {"pixels": [*self.settings.preprocessing.size, 3], "logits": [len(self.settings.classes)]}
        require(wanted.items() <= shapes.items(), f"{folder} is damaged: {GRAPH} does not fit {SETTINGS}.")

    @property
    def classes(self) -> list[str]:
        return list(self.settings.classes)

    @property
    def tasks(self) -> list[list[str]]:
        return [list(task) for task in self.settings.tasks]

    def run(self, pixels_BHWC: np.ndarray) -> dict[str, np.ndarray]:
        """The graph's outputs by name, for uint8 images of the model's size."""
        names = [value.name for value in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, {"pixels": pixels_BHWC}), strict=True))

    def _score(self, sources: list[ImageSource], task: int | None) -> list[Scored | str]:
        def run(source: ImageSource) -> Scored | str:
            if isinstance(pixels := read_fitted(source, self.settings.preprocessing), str):
                return pixels
            outputs = self.run(pixels[None])
            require(np.isfinite(outputs["logits"]).all(), "The export is damaged: its scores are not finite.")
            told = {name: outputs[name].item() for name in ("familiarity", "unknown") if name in outputs}
            return Scored(outputs["logits"][0], **told)

        # One image's activations stay in its core's cache, and no core waits for another.
        with ThreadPoolExecutor(self.threads) as pool:
            return list(pool.map(run, sources))
