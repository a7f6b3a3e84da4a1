"""Short digests of the images that a model has learned, so that none counts twice. They never leave in an upload.

Shapes: N images.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from hf_nullspace.errors import require


class LearnedImages(NamedTuple):
    files_N: Tensor
    pixels_N: Tensor
    """Of what the backbone read, which stays the same if only a file's metadata or lossless format changes."""
    classes_N: Tensor
    tasks_N: Tensor

    @classmethod
    def empty(cls) -> LearnedImages:
        return cls(*(torch.zeros(0, dtype=torch.long) for _ in cls._fields))

    @classmethod
    def read(cls, tensors: Mapping[str, Tensor], num_classes: int) -> LearnedImages:
        kinds = {(tensor.dtype, tensor.dim(), tensor.numel()) for tensor in tensors.values()}
        whole = tensors.keys() == set(cls._fields) and len(kinds) == 1 and kinds.pop()[:2] == (torch.long, 1)
        require(
            whole and all(c in range(num_classes) for c in tensors["classes_N"].unique().tolist()),
            "it does not fit the model.",
        )
        return cls(**tensors)

    def add(self, other: LearnedImages) -> LearnedImages:
        return LearnedImages(*map(torch.cat, zip(self, other, strict=True)))

    def corrected(self, moves: Mapping[tuple[int, int], int | None], kept: list[int]) -> LearnedImages:
        """As for `Correction`. An image that is forgotten can be learned again."""
        ids: dict[int | None, int] = {old: new for new, old in enumerate(kept)}
        pairs = zip(self.tasks_N.tolist(), self.classes_N.tolist(), strict=True)
        classes_N = torch.tensor([ids.get(moves.get(pair, pair[1]), -1) for pair in pairs], dtype=torch.long)
        return LearnedImages(*(part[classes_N >= 0] for part in self._replace(classes_N=classes_N)))
