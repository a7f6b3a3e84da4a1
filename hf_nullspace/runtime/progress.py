"""Progress bars, which show in a terminal or a notebook and stay out of a log file."""

from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress_bar(items: Iterable[Any] | None, description: str, show: bool = True, **options: Any) -> tqdm:
    """A bar that appears after a second and leaves nothing behind. `options` are tqdm's, such as `total` and `unit`."""
    # With `disable=None`, tqdm draws only on a terminal.
    return tqdm(items, description, leave=False, delay=1, disable=None if show else True, **options)
