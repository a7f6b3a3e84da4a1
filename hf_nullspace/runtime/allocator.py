"""Keeping a CPU step's large tensors in the process."""

import ctypes
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def reuse_freed_memory() -> None:
    """Have glibc keep up to 512 MiB of freed blocks, for the rest of the process.

    By default it can hand each step's gradients back to the system, and faulting their pages in again then takes a
    third of an AlexNet step.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the largest that it accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)
