"""The figures of docs/trust.md: unknown images, corrections, and the reports of `learn`, on real photos.

    python scripts/measure_trust.py BIRDS SIGNS CLOTHING --model_name_or_path facebook/dinov2-small --image_size 112

Each dataset needs a train and a test split. Only the head learns, so each image is embedded once, and cached.
The part `adapters` trains too, and runs only if `--parts` names it.
"""

import re
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn.functional import normalize

from hf_nullspace import ContinualClassifier
from hf_nullspace.backbones.head_scores import UNKNOWN_BELOW
from hf_nullspace.classifier.task_data import TaskData
from hf_nullspace.data.images import open_rgb
from hf_nullspace.data.reading import Reading
from hf_nullspace.reporting.tables import format_table

Row = list[Any]


def ranks(data: TaskData, seed: int | None = None) -> np.ndarray:
    """Each image's place in its class: in the files' order, or in a random one."""
    places, rng = np.zeros_like(data.ids), np.random.default_rng(seed)
    for label in np.unique(data.ids):
        count = int((data.ids == label).sum())
        places[data.ids == label] = np.arange(count) if seed is None else rng.permutation(count)
    return places


def only(data: TaskData, mask: np.ndarray) -> TaskData:
    return data.only(np.flatnonzero(mask))


def drawings(data: TaskData) -> TaskData:
    """The strongest tenth of each photo's edges, in black on white."""

    def drawn(source: Any) -> Image.Image:
        grey = open_rgb(source).convert("L").resize((224, 224))
        edges = np.asarray(grey.filter(ImageFilter.GaussianBlur(1.2)).filter(ImageFilter.FIND_EDGES))
        return Image.fromarray(np.where(edges > max(np.quantile(edges, 0.9), 1), 0, 255).astype(np.uint8)).convert(
            "RGB"
        )

    return replace(data, images=[drawn(source) for source in data.images])


@dataclass
class Photos:
    name: str
    train: TaskData
    test: TaskData
    z_ND: Tensor
    """The test images' features."""


class Bench:
    def __init__(self, options: Namespace) -> None:
        self.base, self.settings = options.model_name_or_path, {"image_size": options.image_size, "disable_tqdm": True}
        self.model = ContinualClassifier.from_base(self.base, "zero_shot", head="gaussian", **self.settings)
        self.empty, self.sets = self.model.state, []
        limits = zip(options.data, options.classes, options.train, options.test, strict=True)
        for path, classes, *counts in limits:
            splits = (TaskData.read(path, Reading(), test=test) for test in (False, True))
            train, test = (only(d, (d.ids < classes) & (ranks(d) < n)) for d, n in zip(splits, counts, strict=True))
            self.sets.append(Photos(Path(path).name, train, test, self.features(test)))

    def features(self, data: TaskData) -> Tensor:
        return self.model.backbone.read(data.images, False, True).features()

    def learn(self, *tasks: TaskData, afresh: bool = True) -> str:
        """Returns the last task's report."""
        self.model.state = self.empty if afresh else self.model.state
        return [str(self.model.learn(task, feature_cache=True, skip_learned=False)) for task in tasks][-1]

    def answers(self, test: TaskData, z_ND: Tensor) -> tuple[Tensor, Tensor]:
        """Each test image's top score, and whether it is right."""
        top_N, best_N = self.model.state.open_head().scores(z_ND).double().softmax(1).max(1)
        classes = self.model.classes
        return top_N, torch.tensor([classes[b] == test.classes[i] for b, i in zip(best_N, test.ids, strict=True)])

    def accuracy(self, photos: Photos, among: Any = None) -> float:
        right_N = self.answers(photos.test, photos.z_ND)[1]
        return 100 * float(
            (right_N if among is None else right_N[torch.tensor(np.isin(photos.test.ids, among))]).double().mean()
        )


def split(photos: Photos, images: int, tasks: int, seed: int | None, classes: int | None = None) -> list[TaskData]:
    train, chosen = photos.train, ranks(photos.train, seed) < images
    groups = np.array_split(np.arange(classes or len(train.classes)), tasks)
    return [only(train, chosen & np.isin(train.ids, group)) for group in groups]


def unknowns(bench: Bench, photos: Photos) -> Row:
    """Half the classes are learned, in two tasks."""
    half = len(photos.train.classes) // 2
    bench.learn(*split(photos, 100, 2, None, half))
    head, known_N = bench.model.state.open_head(), torch.from_numpy(photos.test.ids < half)
    foreign_ND = torch.cat([other.z_ND for other in bench.sets if other is not photos])

    def nearest(z_ND: Tensor) -> Tensor:
        return (normalize(z_ND) @ normalize(head.shared["means"]).T).amax(1)

    def auroc(measure: Any, strange_ND: Tensor) -> float:
        values = torch.cat([measure(photos.z_ND[known_N]), measure(strange_ND)])
        return 100 * roc_auc_score(torch.arange(len(values)) < known_N.sum(), values)

    def flagged(z_ND: Tensor) -> float:
        familiarity_N = head.familiarity(z_ND)
        assert familiarity_N is not None
        return 100 * float((familiarity_N < UNKNOWN_BELOW).double().mean())

    measures = (head.familiarity, lambda z_ND: head.scores(z_ND).double().log_softmax(1).amax(1), nearest)
    unseen = [auroc(measure, photos.z_ND[~known_N]) for measure in measures]
    return [flagged(photos.z_ND[known_N]), flagged(foreign_ND), auroc(head.familiarity, foreign_ND), *unseen]


def forgetting(bench: Bench, photos: Photos) -> Row:
    """After the first of three tasks come ten more images of each of its classes, under wrong labels."""
    first, *rest = split(photos, 20, 3, 0)
    places = ranks(photos.train, 0)
    batch = only(photos.train, (places >= 20) & (places < 30) & (photos.train.ids < len(first.classes)))
    bench.learn(first, *rest)
    row = [bench.accuracy(photos)]
    for wrong in ((batch.ids + 1) % len(batch.classes), np.random.default_rng(0).permutation(batch.ids)):
        bench.learn(first, replace(batch, ids=wrong), *rest)
        row.append(bench.accuracy(photos))
        bench.model.forget(1)
        row.append(bench.accuracy(photos))
    return row


def adapters(bench: Bench, photos: Photos) -> Row:
    """`forgetting` with shifted labels under the default method, on 15 classes, and the clean model's trust."""
    first, *rest = split(photos, 40, 3, 0, 15)
    places, test = ranks(photos.train, 0), only(photos.test, photos.test.ids < 15)
    batch = only(photos.train, (places >= 40) & (places < 70) & (photos.train.ids < len(first.classes)))
    clean, wrong = (ContinualClassifier.from_base(bench.base, **bench.settings) for _ in range(2))
    for task in (first, *rest):
        clean.learn(task)
    tasks = (first, replace(batch, ids=(batch.ids + 1) % len(batch.classes)), *rest)
    kept = [wrong.learn(task).method["update_kept"] for task in tasks]
    result, harmed = clean.evaluate(test), wrong.evaluate(test)["accuracy"]
    wrong.forget(1)
    flagged = 100 * result["unknown_images"] / result["num_images"]
    confidence = 100 * mean(answer[0]["score"] for answer in clean.predict(test.images, top_k=1))
    return [result["accuracy"], harmed, wrong.evaluate(test)["accuracy"], str(kept), flagged, confidence]


def another_kind(bench: Bench, photos: Photos) -> Row:
    """Each class in turn gains 15 line drawings, after 15 photos a class. The last figure is for other drawings."""
    places, rows = ranks(photos.train), []
    bench.learn(*split(photos, 15, 1, None))
    start = bench.model.state
    for label in range(len(photos.train.classes)):
        own = photos.train.ids == label
        new, other = (drawings(only(photos.train, own & (places // 15 == part))) for part in (5, 6))
        bench.model.state = start
        before = bench.accuracy(photos, label)
        bench.learn(new, afresh=False)
        right_N = bench.answers(other, bench.features(other))[1]
        rows.append([before, bench.accuracy(photos, label), 100 * float(right_N.double().mean())])
    return [*map(mean, zip(*rows, strict=True)), max(before - after for before, after, _ in rows)]


def reports(bench: Bench, photos: Photos, images: int, tasks: int, seed: int | None) -> tuple[Row, list[float]]:
    """One sequence's row, and how far each printed accuracy is from that on the test images of its classes."""
    errors = []
    for index, task in enumerate(split(photos, images, tasks, seed)):
        if printed := re.search(r"held-out images: ([\d.]+)%", bench.learn(task, afresh=not index)):
            own = [photos.test.classes.index(name) for name in task.classes]
            errors.append(abs(float(printed[1]) - bench.accuracy(photos, own)))
    top_N, right_N = bench.answers(photos.test, photos.z_ND)
    gaps_N = (top_N - right_N.double())[top_N.argsort()]
    calibration = sum(abs(float(part.sum())) for part in gaps_N.tensor_split(10)) / len(gaps_N)
    order = "first" if seed is None else "random"
    figures = [bench.accuracy(photos), len(errors), median(errors) if errors else None, 100 * calibration]
    return [photos.name, f"{order} {images}", tasks, *figures], errors


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs=3, help="the last needs 105 training images a class")
    parser.add_argument("--model_name_or_path", required=True)
    parser.add_argument("--image_size", type=int)
    for name, default in {"classes": [50, 43, 10], "train": [30, 125, 105], "test": [30, 30, 99]}.items():
        parser.add_argument(f"--{name}", nargs=3, type=int, default=default, help="the most, for each dataset")
    parser.add_argument("--parts", nargs="+", default=["unknowns", "forgetting", "another_kind", "reports"])
    options = parser.parse_args()
    bench = Bench(options)
    for part, headings, sets in [
        (unknowns, "Known flagged,Foreign flagged,Foreign AUROC,Unseen AUROC,Top score,Nearest mean", bench.sets),
        (forgetting, "Never saw it,Shifted labels,Forgotten,Shuffled labels,Forgotten", bench.sets),
        (adapters, "Never saw it,Shifted labels,Forgotten,Updates kept,Known flagged,Mean top score", bench.sets[1:2]),
        (another_kind, "Photos before,Photos after,Drawings,Largest loss", bench.sets[-1:]),
    ]:
        if part.__name__ in options.parts:
            rows = [[photos.name, *part(bench, photos)] for photos in sets]
            print(format_table([["Data", *headings.split(",")], *rows]), end="\n\n", flush=True)
    if "reports" in options.parts:
        plans = [(5, 2, 1), (10, 3, 2), (25, 2, None), (100, 3, 3)]
        table, errors = zip(*(reports(bench, photos, *plan) for photos in bench.sets for plan in plans), strict=True)
        print(format_table([["Data", "Images", "Tasks", "Accuracy", "Printed", "Median error", "Calibration"], *table]))
        printed = [error for own in errors for error in own]
        print(f"\nMedian error of {len(printed)} printed accuracies: {median(printed):.1f}", end=". ")
        print(f"Median calibration error: {median(row[-1] for row in table):.1f}")


if __name__ == "__main__":
    main()
