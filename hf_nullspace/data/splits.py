"""One dataset as a sequence of tasks."""

from collections.abc import Mapping, Sequence

import numpy as np
from datasets import ClassLabel, Dataset, DatasetDict

from hf_nullspace.data.columns import find_label_column, is_named_label, read_labels
from hf_nullspace.errors import require, unknown

ClassOrder = int | Sequence[int] | Sequence[str] | None


def split_tasks(
    dataset: Mapping[str, Dataset],
    num_tasks: int,
    *,
    initial_classes: int | None = None,
    class_order: ClassOrder = None,
    max_classes: int | None = None,
    max_train_per_class: int | None = None,
    max_eval_per_class: int | None = None,
    label_column: str | None = None,
    rename_classes: Mapping[str, str] | None = None,
    seed: int = 0,
) -> list[DatasetDict]:
    """Share a dataset's classes out among tasks. No image is decoded.

    Each task has the splits of `dataset`, with the rows of its own classes. A label becomes its class's position in
    the order, so the first task has the labels 0 … k − 1, and the `ClassLabel` names are reordered to match. Other
    columns of labels are dropped, so that a task has one label.

    Args:
        num_tasks: All tasks, the initial one too.
        initial_classes: The size of the first task. The other classes are shared out as evenly as possible.
        class_order: A seed for `numpy.random.RandomState(seed).permutation`, a list of ids or a list of names. A
            list may leave classes out. By default, the dataset's own order.
        max_classes: Keep only the first classes of the order.
        max_train_per_class: Keep a sample of this size of each class of the `train` split.
        max_eval_per_class: The same for all other splits.
        rename_classes: New names for those of these classes that the dataset has.
        seed: Fixes the samples. A smaller sample is part of a larger one, whatever the order.
    """
    require(
        isinstance(dataset, Mapping) and "train" in dataset,
        "split_tasks takes a DatasetDict with a 'train' split; for one Dataset, pass {'train': dataset}.",
    )
    for setting, value in {
        "num_tasks": num_tasks,
        "initial_classes": initial_classes,
        "max_classes": max_classes,
        "max_train_per_class": max_train_per_class,
        "max_eval_per_class": max_eval_per_class,
    }.items():
        require(value is None or value >= 1, f"{setting}={value} must be at least 1.")

    column = find_label_column(dataset["train"].features, label_column)
    names, ids = read_labels(dataset, column, rename_classes)
    order = resolve_order(class_order, names)[:max_classes]
    groups = _share_out(order, num_tasks, initial_classes)
    positions = np.full(len(names), -1)
    positions[order] = np.arange(len(order))
    feature = ClassLabel(names=[names[class_id] for class_id in order])

    tasks = [DatasetDict() for _ in groups]
    for name, split in dataset.items():
        labels = [key for key, value in split.features.items() if is_named_label(key) or isinstance(value, ClassLabel)]
        dropped = sorted({column, *labels})
        relabelled = split.add_column("__position__", positions[ids[name]], feature=feature)
        relabelled = relabelled.remove_columns(dropped).rename_column("__position__", column)
        limit = max_train_per_class if name == "train" else max_eval_per_class
        rows = _shuffled_rows(ids[name], len(names), seed)
        for task, group in zip(tasks, groups, strict=True):
            task[name] = relabelled.select(np.sort(np.concatenate([rows[class_id][:limit] for class_id in group])))
    return tasks


def carve_test_split(train: Dataset, label_column: str, per_class: int | None, seed: int) -> DatasetDict:
    """Make a `test` split of `per_class` training images of each class, or by default a fifth of them."""
    names, ids = read_labels({"train": train}, label_column)
    held = np.zeros(len(train), dtype=bool)
    for name, rows in zip(names, _shuffled_rows(ids["train"], len(names), seed), strict=True):
        count = per_class or max(1, len(rows) // 5)
        require(not 0 < len(rows) <= count, f"The class {name!r} has {len(rows)} images: too few to hold {count} out.")
        held[rows[-count:]] = True
    return DatasetDict({"train": train.select(np.flatnonzero(~held)), "test": train.select(np.flatnonzero(held))})


def split_by_permutation(whole: Dataset, seed: int) -> DatasetDict:
    """The first four fifths of `RandomState(seed).permutation` of the rows train, and the rest test."""
    train, test = np.split(np.random.RandomState(seed).permutation(len(whole)), [len(whole) * 4 // 5])
    return DatasetDict({"train": whole.select(np.sort(train)), "test": whole.select(np.sort(test))})


def resolve_order(class_order: ClassOrder, names: list[str]) -> list[int]:
    """The class ids in the order that `split_tasks` describes."""
    if class_order is None:
        return list(range(len(names)))
    if isinstance(class_order, int):
        require(0 <= class_order < 2**32, f"class_order={class_order} is a seed, and must lie in [0, 2**32).")
        return np.random.RandomState(class_order).permutation(len(names)).tolist()

    ids = {name: class_id for class_id, name in enumerate(names)}
    order = []
    for entry in class_order:
        if isinstance(entry, str):
            if entry not in ids:
                raise unknown("class in class_order", entry, names)
            entry = ids[entry]
        require(
            0 <= entry < len(names),
            f"class_order has the id {entry}, but the dataset has {len(names)} classes. Set class_order to a seed, "
            "or to a list of this dataset's ids or names.",
        )
        order.append(int(entry))
    repeated = [names[class_id] for class_id in np.flatnonzero(np.bincount(order, minlength=1) > 1)] if order else []
    require(not repeated, f"class_order repeats {repeated}.")
    return order


def _share_out(order: list[int], num_tasks: int, initial_classes: int | None) -> list[list[int]]:
    if initial_classes is None:
        require(num_tasks <= len(order), f"num_tasks={num_tasks} is more than the {len(order)} classes.")
        return [part.tolist() for part in np.array_split(order, num_tasks)]
    left = len(order) - initial_classes
    require(
        left >= num_tasks - 1 if num_tasks > 1 else left == 0,
        f"{len(order)} classes do not fill num_tasks={num_tasks} with initial_classes={initial_classes}.",
    )
    return [order[:initial_classes], *(_share_out(order[initial_classes:], num_tasks - 1, None) if left else [])]


def _shuffled_rows(ids: np.ndarray, num_classes: int, seed: int) -> list[np.ndarray]:
    """Each class's row numbers, in an order that depends only on the seed and that class's rows."""
    by_class = np.split(np.argsort(ids, kind="stable"), np.cumsum(np.bincount(ids, minlength=num_classes))[:-1])
    return [np.random.RandomState([seed, class_id]).permutation(rows) for class_id, rows in enumerate(by_class)]
