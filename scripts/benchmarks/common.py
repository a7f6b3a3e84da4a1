"""Rows, clocks and data that the parts share."""

import multiprocessing
import statistics
import sys
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from transformers import TrainerCallback

from hf_nullspace import split_tasks
from hf_nullspace.data.columns import find_image_column, find_label_column
from hf_nullspace.data.sources import load_source

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# For `learn`, where only its steps are timed. The tasks of `load_tasks` may repeat images.
TIMED: dict[str, Any] = {"assess": False, "skip_learned": False}


class Row(NamedTuple):
    work: str
    unit: str
    value: float
    baseline: str = ""
    baseline_value: float | None = None
    target: str = ""

    @property
    def ratio(self) -> float | None:
        return self.value / self.baseline_value if self.baseline_value else None


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return perf_counter()


class StepClock(TrainerCallback):
    def __init__(self, warm_up: int) -> None:
        self.warm_up = warm_up
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(now())

    def seconds(self) -> float:
        """The median step after the warm-up, with its data loading."""
        return statistics.median(end - start for start, end in pairwise(self.times[self.warm_up - 1 :]))


def in_own_process[T](function: Callable[..., T], *args: Any) -> T:
    """A spawned process would start with this one's peak memory on its record. A fork server's children do not."""
    multiprocessing.set_forkserver_preload([])
    method = "spawn" if sys.platform == "win32" else "forkserver"
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as process:
        return process.submit(function, *args).result()


def load_tasks(options: Namespace, num_tasks: int, classes: int, images: int) -> list[Dataset]:
    """Tasks of exactly these numbers of classes and images, in the columns `image` and `label`."""
    train = load_source(options.dataset_name)["train"]
    chosen = options.label_column or ("fine_label" if "fine_label" in train.features else None)
    label, image = find_label_column(train.features, chosen), find_image_column(train.features)
    names = {old: new for old, new in {image: "image", label: "label"}.items() if old != new}
    train = train.select_columns([image, label]).rename_columns(names)
    tasks = [
        task["train"].shuffle(0) for task in split_tasks({"train": train}, num_tasks, max_classes=num_tasks * classes)
    ]
    return [task.select([row % len(task) for row in range(images)]) for task in tasks]
