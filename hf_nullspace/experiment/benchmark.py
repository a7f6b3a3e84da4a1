"""The data side of a run: its settings, and the checked sequence of tasks that they describe."""

import logging
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict, Features

from hf_nullspace.config import DataSettings
from hf_nullspace.data.columns import find_image_column, find_label_column, read_labels
from hf_nullspace.data.reading import Reading, Unlabelled
from hf_nullspace.data.sources import load_source
from hf_nullspace.data.splits import carve_test_split, resolve_order, split_by_permutation, split_tasks
from hf_nullspace.errors import require
from hf_nullspace.experiment.class_names import benchmark_names, names_in_column
from hf_nullspace.reporting.tables import printable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Benchmark:
    settings: DataSettings
    """With the columns and splits that were found."""
    tasks: list[DatasetDict]
    """Each has a `train` and a `test` split. A label is a position in the class order."""
    class_names: list[list[str]]
    test_labels: list[np.ndarray]

    @property
    def test_sizes(self) -> list[int]:
        return [len(labels) for labels in self.test_labels]


def load_benchmark(settings: DataSettings, hints: Mapping[str, Any]) -> Benchmark:
    def choice(key: str, available: Container[str]) -> str | None:
        return getattr(settings, key) or (hints[key] if hints.get(key) in available else None)

    def columns(features: Features) -> tuple[str, str]:
        return (
            find_image_column(features, choice("image_column", features)),
            find_label_column(features, choice("label_column", features)),
        )

    reading = Reading(settings.image_column, settings.label_column, settings.class_folders, settings.no_label)
    source = load_source(settings.dataset_name, settings.dataset_revision, reading)
    if source.layout.features:  # a mistake shows before the download
        columns(source.layout.features)
    train_split = choice("train_split", source) or "train"
    if settings.resplit_seed is not None and len(source) == 1 and not settings.train_split:
        (train_split,) = source
    train_split = source.find(train_split, "train_split")
    test_split = source.find(named, "test_split") if (named := choice("test_split", source)) else None
    require(train_split != test_split, f"train_split and test_split are both {train_split!r}.")
    image_column, label_column = columns(source[train_split].features)
    train = source.labelled(train_split, label_column)
    if test_split is None:
        with suppress(Unlabelled):
            test_split = source.test_split(label_column, besides=train_split)
    test = source.labelled(test_split, label_column) if test_split else None
    for line in source.summary():
        logger.info("%s", printable(line))
    labels_found = read_labels({"train": train, **({"test": test} if test else {})}, label_column)[0]
    name_column = choice("name_column", train.features)
    renames = (names_in_column(train, label_column, name_column) if name_column else {}) | (
        settings.rename_classes or {}
    )
    renames = benchmark_names(labels_found, renames, settings.wordnet_names, settings.clean_names)
    names_by_id = list(renames.values())
    if test is None and settings.resplit_seed is not None:
        train, test = split_by_permutation(train, settings.resplit_seed).values()
    _check_sizes(settings, len(names_by_id), train, test)

    if settings.validation_per_class or test is None:
        if not settings.validation_per_class:
            logger.warning(
                "The dataset has no test split with labels, so a fifth of each class is held out for testing."
            )
        splits = carve_test_split(train, label_column, settings.validation_per_class, settings.split_seed)
    else:
        splits = DatasetDict({"train": train, "test": test})
    tasks = split_tasks(
        splits.select_columns([image_column, label_column]),
        settings.num_tasks,
        initial_classes=settings.initial_classes,
        class_order=[names_by_id[class_id] for class_id in resolve_order(settings.class_order, names_by_id)],
        max_classes=settings.max_classes,
        max_train_per_class=settings.max_train_per_class,
        max_eval_per_class=settings.max_eval_per_class,
        label_column=label_column,
        rename_classes=renames,
        seed=settings.split_seed,
    )

    names = tasks[0]["train"].features[label_column].names
    labels = [read_labels(task, label_column)[1] for task in tasks]
    for split in splits:
        absent = np.setdiff1d(np.arange(len(names)), np.concatenate([ids[split] for ids in labels]))
        require(not len(absent), f"These classes have no {split} image: {[names[i] for i in absent[:10]]}.")
    found = replace(
        settings,
        image_column=image_column,
        label_column=label_column,
        name_column=name_column,
        train_split=train_split,
        test_split=test_split,
    )
    class_names = [[names[i] for i in np.unique(ids["train"])] for ids in labels]
    return Benchmark(found, tasks, class_names, [ids["test"] for ids in labels])


def _check_sizes(settings: DataSettings, num_classes: int, train: Dataset, test: Dataset | None) -> None:
    sizes = {
        "expected_classes": num_classes,
        "expected_train_images": len(train),
        "expected_test_images": len(test or ()),
    }
    for key, size in sizes.items():
        expected = getattr(settings, key)
        require(expected in (None, size), f"The recipe has {key}={expected}, but {settings.dataset_name} has {size}.")
