"""A linear layer on embeddings, as a value."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Linear(NamedTuple):
    """A weight (class × dimension) and a bias on unit image embeddings, applied in their own precision."""

    weight: Tensor
    bias: Tensor

    def __call__(self, images_BD: Tensor) -> Tensor:
        with torch.autocast(images_BD.device.type, enabled=False):
            return nn.functional.linear(images_BD, self.weight, self.bias)

    def to(self, target: torch.device | torch.dtype | str) -> Linear:
        return Linear(self.weight.to(target), self.bias.to(target))

    def widened(self, size: int) -> Linear:
        """The same logits from unit wide features, of whose length the embedding has 1 / √2."""
        added = size - self.weight.shape[1]
        return Linear(nn.functional.pad(self.weight * 2**0.5, (0, added)), self.bias) if added else self

    @staticmethod
    def join(heads: list[Linear]) -> Linear:
        return Linear(torch.cat([head.weight for head in heads]), torch.cat([head.bias for head in heads]))
