"""Finding a dataset's images and labels, without decoding an image."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from datasets import ClassLabel, Dataset, Features, Image, Value

from hf_nullspace.data.names import class_key, no_label_markers, require_few_enough, words
from hf_nullspace.errors import UsageError, require, unknown

_LABEL_NAMES = (
    "labels?",
    "(label|class|category)names?|class(es)?|categor(y|ies)|classlabel",
    "target|species|breed|diagnosis|dx|tags?|(label|class|category)(id|idx|index)",
)
_NO_CLASSES = re.compile(
    r"\b(file\w*|\w*path|url|id|idx|index|text|description|caption|prompt|date|width|height|split)\b"
    r"|^(image|img)( name)?$"
)


def find_image_column(features: Features, chosen: str | None = None) -> str:
    candidates = [name for name, feature in features.items() if isinstance(feature, Image)]
    return _choose("image_column", features, chosen, candidates, candidates)


def find_label_column(features: Features, chosen: str | None = None) -> str:
    """The column named `label`, or else the `ClassLabel`, or else one that is named like a label, or the only one."""
    classes = [name for name, feature in features.items() if isinstance(feature, ClassLabel)]
    plain = [
        name
        for name, feature in features.items()
        if isinstance(feature, Value) and any(kind in feature.dtype for kind in ("string", "int", "bool"))
    ]
    unusable = [name for name in label_like(features) if name not in classes + plain]
    likely = [name for name in features if is_named_label(name)] or classes or label_like(plain) or unusable
    likely = likely or [name for name in plain if may_hold_classes(name)]
    return _choose("label_column", features, chosen, likely, classes + plain)


def is_named_label(column: str) -> bool:
    return column.strip().lower() in ("label", "labels")


def may_hold_classes(column: str) -> bool:
    """False for a column that is named as one of files, ids, captions or sizes."""
    return not _NO_CLASSES.search(" ".join(words(column)))


def label_like(columns: Iterable[str]) -> list[str]:
    """The columns whose names are the best sign of labels, if any are."""
    keys = {column: "".join(words(column)) for column in columns}
    ranked = ([column for column, key in keys.items() if re.fullmatch(pattern, key)] for pattern in _LABEL_NAMES)
    return next(filter(None, ranked), [])


def _choose(setting: str, features: Features, chosen: str | None, likely: list[str], possible: list[str]) -> str:
    kind = setting.removesuffix("_column")
    if chosen is None:
        require(
            likely, f"The dataset has no column of {kind}s; its columns are {', '.join(features)}. See --{setting}."
        )
        require(len(likely) == 1, f"Several columns could hold the {kind}s: set {setting} to one of {likely}.")
        chosen = likely[0]
    if chosen not in features:
        raise unknown(setting, chosen, features)
    others = f" Set {setting} to one of {possible}, or convert it." if possible else ""
    require(chosen in possible, f"{setting}={chosen!r} is a column of {features[chosen]}, not of {kind}s.{others}")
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
        own = splits[name].features[column]
        both_named = isinstance(own, ClassLabel) and isinstance(feature, ClassLabel)
        require(both_named or own == feature, f"The splits disagree on the type of {column!r}.")

    ids = {name: labels.to_numpy() for name, labels in values.items()}
    if isinstance(feature, ClassLabel):
        names = list(feature.names)
        for name, split in splits.items():
            if (own := split.features[column]) != feature:  # as where a split of folders lacks a class
                names += sorted(set(own.names) - set(names))
                ids[name] = np.array(ClassLabel(names=names).str2int(own.names))[ids[name]]
    else:
        distinct = np.unique(np.concatenate(list(ids.values())))
        names = [str(value) for value in distinct]
        ids = {name: np.searchsorted(distinct, labels) for name, labels in ids.items()}
    names = [(renames or {}).get(name, name) for name in names]
    require_few_enough(len(names))
    _require_distinct(names)
    return names, ids


def labelled_rows(split: Dataset, column: str, no_label: Collection[str] | None) -> Dataset:
    """Without the rows that have no label, and without a class whose name says so."""
    feature, values = split.features[column], split.with_format("arrow", columns=[column])[:][column]
    if not isinstance(feature, ClassLabel):
        markers = no_label_markers([str(value) for value in values.drop_null().unique().to_pylist()], no_label)
        kept = np.array([value is not None and str(value) not in markers for value in values.to_pylist()], bool)
        return split if kept.all() else split.select(np.flatnonzero(kept))

    markers, ids = no_label_markers(feature.names, no_label), values.fill_null(-1).to_numpy()
    if markers:
        is_class = np.array([name not in markers for name in feature.names])
        ids = np.where((ids >= 0) & is_class[ids], np.cumsum(is_class)[ids] - 1, -1)
        classes = ClassLabel(names=[name for name in feature.names if name not in markers])
        split = split.remove_columns(column).add_column(column, ids, feature=classes)
    return split if (ids >= 0).all() else split.select(np.flatnonzero(ids >= 0))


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
