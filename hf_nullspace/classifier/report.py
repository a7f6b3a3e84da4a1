"""What a classifier says of a task that it has learned, and of labelled images that it is tested on."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from hf_nullspace.reporting.summaries import learn_summary

# Fewer images than this say too little about an accuracy.
MIN_TRIAL_IMAGES = 10


class Prediction(list[dict[str, Any]]):
    """An image's best classes, each a `label` and a `score`. The attributes are None for a head that cannot tell."""

    familiarity: float | None = None
    """From 0 to 1: about the share of the learned classes' images that are stranger than this one."""
    unknown: bool | None = None
    """Whether it is too unlike those for the scores to mean much."""


@dataclass(frozen=True)
class TaskReport:
    """What one call of `learn` did. Printing it gives the report of the `learn` command."""

    num_old_classes: int
    repeats: dict[str, Any]
    """The images that were skipped: the numbers `learned` before and of `copies`, and `conflicts` of their labels."""
    task: int | None = None
    """The task's number, or None if no image was new and nothing changed."""
    images_per_class: dict[str, int] = field(default_factory=dict)
    added: list[str] = field(default_factory=list)
    """Those of the task's classes that are new."""
    steps: int = 0
    batch_size: int | None = None
    loss: float | None = None
    """The mean training loss."""
    accuracy: dict[str, Any] | None = None
    """As from `evaluate`, on images of this task; `held_out` says whether the model was fitted to them."""
    suspects: list[dict[str, Any]] = field(default_factory=list)
    """Each `image` whose `label` looks wrong, the class that it `looks_like`, and that one's `score`. Surest first."""
    old_classes: dict[str, Any] | None = None
    """The accuracy on old classes `before` and `after`, if there is `eval_data` on which it was `measured`."""
    seconds: dict[str, float] = field(default_factory=dict)
    method: dict[str, Any] = field(default_factory=dict)
    """The method's own account, such as the size of its bases."""
    evaluation: dict[str, Any] | None = None
    """What `evaluate` gives for the task's `eval_data`."""
    data: list[str] = field(default_factory=list)
    """What the reader found: layout, splits, classes, images and skipped files."""

    def __str__(self) -> str:
        return learn_summary(asdict(self))


def tally(pairs: Iterable[tuple[str, str]], tasks: list[list[str]]) -> dict[str, Any]:
    """Accuracies in per cent, from pairs of a true and a predicted class name."""
    counts = Counter(pairs)
    totals: Counter[str] = Counter()
    for (truth, _), count in counts.items():
        totals[truth] += count

    def accuracy(names: Iterable[str]) -> float | None:
        tested = sum(totals[name] for name in names)
        return 100 * sum(counts[name, name] for name in names) / tested if tested else None

    known = {name for task in tasks for name in task}
    return {
        "accuracy": accuracy(totals),
        "num_images": totals.total(),
        "per_class": {name: accuracy([name]) for name in totals},
        "counts": {name: [counts[name, name], total] for name, total in totals.items()},
        "per_task": [accuracy(task) for task in tasks],
        "confusions": [{"class": a, "taken_for": b, "images": n} for (a, b), n in counts.most_common() if a != b],
        "unknown_classes": [name for name in totals if name not in known],
    }
