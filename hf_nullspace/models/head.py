"""The one linear layer that every kind of head ends as."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Head(NamedTuple):
    """A weight (class × dimension) and a bias on unit image embeddings, applied in their own precision."""

    weight: Tensor
    bias: Tensor

    def __call__(self, images_BD: Tensor) -> Tensor:
        with torch.autocast(images_BD.device.type, enabled=False):
            return nn.functional.linear(images_BD, self.weight, self.bias)

    def to(self, target: torch.device | torch.dtype | str) -> "Head":
        return Head(self.weight.to(target), self.bias.to(target))

    def widened(self, size: int) -> "Head":
        """The same logits from unit wide features, of whose length the embedding has 1 / √2."""
        added = size - self.weight.shape[1]
        return Head(nn.functional.pad(self.weight * 2**0.5, (0, added)), self.bias) if added else self

    @staticmethod
    def join(heads: "list[Head]") -> "Head":
        return Head(torch.cat([head.weight for head in heads]), torch.cat([head.bias for head in heads]))
