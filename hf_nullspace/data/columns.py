"""Finding a dataset's images and labels, without decoding an image."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from datasets import ClassLabel, Dataset, Features, Image, Value

from hf_nullspace.data.names import class_key, require_few_enough
from hf_nullspace.errors import UsageError, require, unknown


def find_image_column(features: Features, chosen: str | None = None) -> str:
    candidates = [name for name, feature in features.items() if isinstance(feature, Image)]
    return _choose("image_column", features, chosen, candidates, candidates)


def find_label_column(features: Features, chosen: str | None = None) -> str:
    classes = [name for name, feature in features.items() if isinstance(feature, ClassLabel)]
    plain = [
        name
        for name, feature in features.items()
        if isinstance(feature, Value) and ("string" in feature.dtype or "int" in feature.dtype)
    ]
    likely = classes or [name for name in plain if name in ("label", "labels")] or plain
    return _choose("label_column", features, chosen, likely, classes + plain)


def _choose(setting: str, features: Features, chosen: str | None, likely: list[str], possible: list[str]) -> str:
    kind = setting.removesuffix("_column")
    if chosen is None:
        require(likely, f"The dataset has no column of {kind}s; its columns are {', '.join(features)}.")
        require(len(likely) == 1, f"Several columns could hold the {kind}s: set {setting} to one of {likely}.")
        return likely[0]
    if chosen not in features:
        raise unknown(setting, chosen, features)
    require(chosen in possible, f"{setting}={chosen!r} is a column of {features[chosen]}, not of {kind}s.")
    return chosen


def read_labels(
    splits: Mapping[str, Dataset], column: str, renames: Mapping[str, str] | None = None
) -> tuple[list[str], dict[str, np.ndarray]]:
    """The class names by id, and each split's class ids.

    A `ClassLabel` column brings its own ids. The values of a text or integer column are numbered in sorted order.
    """
    values = {name: split.with_format("arrow", columns=[column])[:][column] for name, split in splits.items()}
    feature = next(iter(splits.values())).features[column]
    for name, labels in values.items():
        unlabelled = labels.null_count or (isinstance(feature, ClassLabel) and (labels.to_numpy() < 0).any())
        require(not unlabelled, f"The split {name!r} has rows with no label in the column {column!r}.")
        require(splits[name].features[column] == feature, f"The splits disagree on the classes of {column!r}.")

    ids = {name: labels.to_numpy() for name, labels in values.items()}
    if isinstance(feature, ClassLabel):
        names = list(feature.names)
    else:
        distinct = np.unique(np.concatenate(list(ids.values())))
        names = [str(value) for value in distinct]
        ids = {name: np.searchsorted(distinct, labels) for name, labels in ids.items()}
    names = [(renames or {}).get(name, name) for name in names]
    require_few_enough(len(names))
    _require_distinct(names)
    return names, ids


def image_sources(dataset: Dataset, column: str) -> Sequence[Any]:
    """The column's images as they are stored, each a mapping of `bytes` and `path`."""
    return dataset.with_format(None).select_columns(column).cast_column(column, Image(decode=False))[column]


def _require_distinct(names: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (key := class_key(name)) in seen:
            raise UsageError(
                f"The data has the classes {seen[key]!r} and {name!r}, which differ only in case, spaces or "
                "Unicode form. Join them if they are one class, or rename one."
            )
        seen[key] = name
