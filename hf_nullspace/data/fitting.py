"""Images at a model's size, one by one, with why any cannot be read. It needs no torch."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from hf_nullspace.data.images import UNREADABLE, ImageSource, open_rgb
from hf_nullspace.data.preprocessing import Preprocessing
from hf_nullspace.errors import first_line

_CHUNK = 256


def read_fitted(source: ImageSource, preprocessing: Preprocessing) -> np.ndarray | str:
    """The image as uint8 (height, width, channel), or why it cannot be read."""
    try:
        return np.asarray(preprocessing.fit(open_rgb(source, preprocessing.decoded_side)))
    except UNREADABLE as error:
        return first_line(error)


def unreadable_message(faults: list[str]) -> str:
    return "\n  ".join([f"{len(faults)} of the images cannot be read:", *faults])


def chunks[T](items: Iterable[T]) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, _CHUNK)):
        yield chunk
