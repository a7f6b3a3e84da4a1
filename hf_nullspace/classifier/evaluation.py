"""Testing a classifier on labelled images."""

import os
from collections import defaultdict
from collections.abc import Container
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hf_nullspace.classifier.predictor import Predictor, Testing
from hf_nullspace.classifier.report import Prediction, tally
from hf_nullspace.classifier.task_data import TaskData
from hf_nullspace.data.images import describe, open_rgb
from hf_nullspace.data.reading import Reading
from hf_nullspace.data.sources import Data
from hf_nullspace.errors import require
from hf_nullspace.reporting.evaluation_page import MAX_MISTAKES, SIGNATURE, THUMBNAIL_SIDE, Mistake, evaluation_page
from hf_nullspace.runtime.progress import progress_bar


class Answer(NamedTuple):
    row: int
    truth: str
    prediction: Prediction

    @property
    def pair(self) -> tuple[str, str]:
        return self.truth, self.prediction[0]["label"]


def answers(
    classifier: Predictor, test: TaskData, testing: Testing, among: Container[str] | None = None
) -> list[Answer]:
    """For each image, or for those of some classes. A conv net is told the task."""
    names = test.names_in(classifier.classes)
    truth = [names[label] for label in test.ids.tolist()]
    last = max(testing.owners.values(), default=None)
    groups: dict[int | None, list[int]] = defaultdict(list)
    for row, name in enumerate(truth):
        if among is None or name in among:
            groups[testing.owners.get(name, last)].append(row)
    found: list[Answer] = []
    for task, rows in groups.items():
        shown = progress_bar(rows, "Evaluating", testing.progress, unit="image")
        best = classifier.predict((test.images[row] for row in shown), top_k=1, task=task)
        found += [Answer(row, truth[row], prediction) for row, prediction in zip(rows, best, strict=True)]
    return found


def tested(found: list[Answer], tasks: list[list[str]]) -> dict[str, Any]:
    flags = [answer.prediction.unknown for answer in found]
    unknown = None if None in flags else flags.count(True)
    return tally((answer.pair for answer in found), tasks) | {"unknown_images": unknown}


def evaluate(
    classifier: Predictor,
    data: Data,
    reading: Reading,
    report: str | os.PathLike[str] | None,
    testing: Testing,
) -> dict[str, Any]:
    page = None if report is None else _writable(Path(report).expanduser())
    test = TaskData.read(data, reading, test=True)
    found, notes = answers(classifier, test, testing), list(test.found)
    if len(testing.learned) and (count := np.isin(test.digests, testing.learned).sum()):
        notes.append(f"The model has learned {count:,} of these images, which flatters its accuracy.")
    result = tested(found, classifier.tasks) | {"data": notes}
    if page and testing.is_main_process:
        page.write_text(evaluation_page(result, _worst_mistakes(found, test)), "utf-8")
    return result


def _writable(page: Path) -> Path:
    """A slip of the hand, such as the name of a photo or of a model's file, must not cost that file."""
    require(page.suffix.lower() in (".html", ".htm") and not page.is_dir(), f"The report {page} must be an .html file.")
    if page.exists():
        with page.open("rb") as file:
            start = file.read(200)
        require(not start or SIGNATURE.encode() in start, f"{page} is no earlier report. Choose another name.")
    page.parent.mkdir(parents=True, exist_ok=True)
    return page


def _worst_mistakes(found: list[Answer], test: TaskData) -> list[Mistake]:
    """The wrong answers that were given with most confidence."""
    wrong = [answer for answer in found if len(set(answer.pair)) > 1]
    mistakes = []
    for row, truth, prediction in sorted(wrong, key=lambda answer: -answer.prediction[0]["score"])[:MAX_MISTAKES]:
        image, jpeg = open_rgb(test.images[row], THUMBNAIL_SIDE).copy(), BytesIO()
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        image.info.clear()  # the page may be passed on, and a photo's comment need not be
        image.save(jpeg, "JPEG", quality=80)
        name, best = describe(test.images[row], row), prediction[0]
        mistakes.append(Mistake(name, truth, best["label"], best["score"], bool(prediction.unknown), jpeg.getvalue()))
    return mistakes
