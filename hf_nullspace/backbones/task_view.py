"""Which task a network is looked at for, in the parts of it that differ from task to task."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _View(threading.local):
    task: int | None = None
    """None is the task in training."""
    batch_statistics: bool = True


view = _View()
"""Each thread has its own, so that threads can share a model."""


@contextmanager
def viewing(task: int | None, batch_statistics: bool = False) -> Iterator[None]:
    """Use this task's scalings and, unless told to use each batch's own, its normalisation statistics."""
    before = view.task, view.batch_statistics
    view.task, view.batch_statistics = task, batch_statistics or task is None
    try:
        yield
    finally:
        view.task, view.batch_statistics = before
