"""Keeping a CPU step's large tensors in the process."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The largest block that glibc will serve from its heap. Its own thresholds rise to this, and twice this.
_LARGEST = 2**25


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Have glibc keep freed blocks until the end of this block.

    By default it hands each step's activations back to the system. Faulting their pages in again then takes a seventh
    of a ViT step, and a third of an AlexNet step.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST)
        libc.malloc_trim(0)
