"""When two class names are the same class."""

import unicodedata


def class_key(name: str) -> str:
    """Names that differ only in case, outer spaces or Unicode normal form name one class."""
    return unicodedata.normalize("NFC", name.strip().casefold())
