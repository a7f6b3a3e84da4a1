"""Saying what to do when memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hf_nullspace.errors import UsageError


@contextmanager
def short_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA's allocator has an error type of its own.
        named = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
        if not (named or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
        raise UsageError(f"Out of memory. {advice}") from error
