"""When two class names are the same class, which names are no class, and how many classes there may be."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from hf_nullspace.errors import require

MAX_CLASSES = 25_000
_NO_LABEL = re.compile(r"|-1|_?(un|not?[ _-]?)label(l?ed|s)?|#?n/a|<na>|#(div/0|ref|value|num|null)!|#name\?")
_MAYBE_NO_LABEL = ("na", "nan", "null", "none", "unknown", "?", "-")


def require_few_enough(num_classes: int) -> None:
    require(num_classes <= MAX_CLASSES, f"{num_classes:,} classes are over the limit of {MAX_CLASSES:,}.")


def class_key(name: str) -> str:
    """Names that differ only in case, outer spaces or Unicode normal form name one class."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def words(name: str) -> list[str]:
    """`trainLabels_2` as train, labels, 2."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def no_label_markers(labels: Collection[str], chosen: Collection[str] | None, typed: bool = False) -> set[str]:
    """Those of the labels that stand for "no label": the `chosen` ones, or by default the usual ones.

    Args:
        typed: The labels are a table's cells, where a word such as `none` may be a class or a gap.
    """
    if chosen is not None:
        keys = {"", *map(class_key, [chosen] if isinstance(chosen, str) else chosen)}
        return {label for label in labels if class_key(label) in keys}
    markers = {label for label in labels if _NO_LABEL.fullmatch(class_key(label))}
    doubtful = sorted(label for label in labels if typed and class_key(label) in _MAYBE_NO_LABEL)
    if "-1" in markers and (set(labels) - markers == {"1"} or any(re.fullmatch(r"-[2-9]", label) for label in labels)):
        doubtful.append("-1")
    require(
        not doubtful,
        f"The labels {doubtful} may be classes, or may stand for no label. List those that stand for none with "
        "--no_label, or pass --no_label '' if all are classes.",
    )
    return markers


def some(names: Sequence[str], limit: int = 5) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
