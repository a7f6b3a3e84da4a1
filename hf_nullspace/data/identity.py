"""Telling images apart, and picking some without reading them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hf_nullspace.data.images import ImageSource


def short_digest(content: bytes) -> int:
    """64 bits: among ten million images, two share them by chance in one model of 370,000."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


@dataclass(frozen=True)
class Rows(Sequence[ImageSource]):
    sources: Sequence[ImageSource]
    rows: list[int]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return Rows(self.sources, self.rows[index]) if isinstance(index, slice) else self.sources[self.rows[index]]
