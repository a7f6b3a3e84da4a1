"""Batches for a model that normalises over its batch."""

from collections.abc import Iterator

import torch

from hf_nullspace.data.cache import whole_batches
from hf_nullspace.runtime.distributed import own_share, world_size


class WholeEpochs:
    """This process's part of each batch, shuffled anew for every pass. No image is repeated to fill a batch."""

    def __init__(self, count: int, size: int, drop_last: bool, seed: int) -> None:
        self.count, self.size = count, size * world_size()
        self.used = max(count - count % self.size, min(count, self.size)) if drop_last else count
        self.generator = torch.Generator().manual_seed(seed)

    def __len__(self) -> int:
        return len(whole_batches(torch.arange(self.used), self.size, 2 * world_size()))

    def __iter__(self) -> Iterator[list[int]]:
        order = torch.randperm(self.count, generator=self.generator)[: self.used]
        return (list(own_share(batch.tolist())) for batch in whole_batches(order, self.size, 2 * world_size()))
