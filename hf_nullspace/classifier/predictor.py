"""Predicting and evaluating, which a model and its ONNX export do alike. It needs no torch."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hf_nullspace.classifier.report import Prediction
from hf_nullspace.data.fitting import chunks, unreadable_message
from hf_nullspace.data.images import ImageSource, describe, each_image
from hf_nullspace.errors import require

if TYPE_CHECKING:
    from hf_nullspace.data.sources import Data


class Scored(NamedTuple):
    """What a head says of one image."""

    logits_C: np.ndarray
    familiarity: float | None = None
    unknown: bool | None = None

    def best(self, classes: list[str], count: int) -> Prediction:
        odds_C = np.exp(self.logits_C.astype(np.float64) - self.logits_C.max())
        scores_C, ids = odds_C / odds_C.sum(), np.argsort(-self.logits_C, kind="stable")[:count]
        prediction = Prediction({"label": classes[i], "score": float(scores_C[i])} for i in ids)
        prediction.familiarity, prediction.unknown = self.familiarity, self.unknown
        return prediction


class Testing(NamedTuple):
    """What a test must know of a model, apart from its answers."""

    owners: dict[str, int]
    """Each class's task, if the model must be told it."""
    learned: np.ndarray
    """The digests of the files that it has learned."""
    is_main_process: bool = True
    progress: bool = True


class Predictor(ABC):
    @property
    @abstractmethod
    def classes(self) -> list[str]: ...

    @property
    @abstractmethod
    def tasks(self) -> list[list[str]]: ...

    def predict(
        self, images: Iterable[ImageSource] | ImageSource, top_k: int = 5, task: int | None = None
    ) -> list[Prediction]:
        """For each image, its `top_k` classes, best first. Scores over all classes sum to 1.

        Each image's list also has the attributes `unknown` and `familiarity`.

        Args:
            images: Paths, PIL images, open files, arrays or tensors; one, or several.
            task: For a conv net, the images' task, as an index into `tasks`. Only its classes are candidates.
        """
        predictions, faults = [], []
        for index, (source, answer) in enumerate(self.predict_each(images, top_k, task)):
            if isinstance(answer, str):
                faults.append(f"{describe(source, index)}: {answer}")
            else:
                predictions.append(answer)
        require(not faults, unreadable_message(faults))
        return predictions

    def predict_each(
        self, images: Iterable[ImageSource] | ImageSource, top_k: int = 5, task: int | None = None
    ) -> Iterator[tuple[ImageSource, Prediction | str]]:
        """`predict` in constant memory. It yields each image with its classes, or with why it cannot be read."""
        require(self.classes, "The classifier has no classes yet. Call learn first.")
        require(top_k >= 1, f"top_k={top_k} must be at least 1.")
        classes, top_k = self.classes, min(top_k, self._candidates(task))
        for chunk in chunks(each_image(images)):
            for source, scored in zip(chunk, self._score(chunk, task), strict=True):
                yield source, scored if isinstance(scored, str) else scored.best(classes, top_k)

    def evaluate(
        self,
        data: Data,
        image_column: str | None = None,
        label_column: str | None = None,
        report: str | os.PathLike[str] | None = None,
        **reading: Any,
    ) -> dict[str, Any]:
        """The accuracy overall, per class and per task, in per cent. Images of classes that it lacks count as wrong.

        Args:
            data: As for `learn`, but of several splits the test split is used.
            report: Where to write a page with the confusion matrix and the worst mistakes.
        """
        from hf_nullspace.classifier.evaluation import evaluate
        from hf_nullspace.data.reading import Reading

        return evaluate(self, data, Reading(image_column, label_column, **reading), report, self._testing())

    @abstractmethod
    def _score(self, sources: list[ImageSource], task: int | None) -> Iterable[Scored | str]:
        """For each image, its scores or why it cannot be read."""

    def _candidates(self, task: int | None) -> int:
        """The number of classes among which a prediction for this task chooses."""
        require(task is None, "task is for task-incremental models. This one predicts among all its classes.")
        return len(self.classes)

    def _testing(self) -> Testing:
        return Testing({}, np.zeros(0, np.int64))
