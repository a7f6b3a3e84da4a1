"""Wall-clock time by kind of work, with compilation kept apart."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter

import torch
from torch._dynamo.utils import calculate_time_spent


class Stopwatch:
    def __init__(self, seconds: Mapping[str, float] | None = None) -> None:
        self.seconds: dict[str, float] = defaultdict(float, seconds or {})

    @contextmanager
    def measure(self, kind: str) -> Iterator[None]:
        """Add the block's time to `kind`, except for what `torch.compile` took, which goes to `compile`."""
        start, compiled_before = perf_counter(), _compile_seconds()
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        compiling = _compile_seconds() - compiled_before
        self.seconds["compile"] += compiling
        self.seconds[kind] += perf_counter() - start - compiling


def _compile_seconds() -> float:
    return calculate_time_spent().get("total_wall_time", 0.0)
