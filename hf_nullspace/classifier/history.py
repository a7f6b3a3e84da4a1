"""Where a model has been. A save or a push may replace only what the model itself came from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class History:
    """All the states of one classifier share one of these, which every save and push adds to."""

    folders: dict[Path, Any] = field(default_factory=dict)
    """The manifest that this classifier last read or saved in each folder."""
    known: set[str] = field(default_factory=set)
    """Digests of the versions of the model that it has read, saved or pushed, and of their cards' notes."""
    card: Callable[[], str] = str
    """The card as it is now, with the owner's notes. It is a function, so that predicting need not download it."""
