"""When two class names are the same class, and how many classes there may be."""

import unicodedata

from hf_nullspace.errors import require

MAX_CLASSES = 25_000


def require_few_enough(num_classes: int) -> None:
    require(num_classes <= MAX_CLASSES, f"{num_classes:,} classes are over the limit of {MAX_CLASSES:,}.")


def class_key(name: str) -> str:
    """Names that differ only in case, outer spaces or Unicode normal form name one class."""
    return unicodedata.normalize("NFC", name.strip().casefold())
