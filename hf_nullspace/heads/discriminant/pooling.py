"""The means that a head scores: each class's batches, pooled where they do not differ.

More photos of a class sharpen its one mean. Drawings of it get a second, since the midpoint would suit neither kind.

Shapes: G batches, R means after pooling, N images, D the features' size.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_nullspace.errors import require
from hf_nullspace.heads.discriminant.statistics import ClassStatistics

# Two means differ if their squared distance is over _CHANCE times what sampling explains, plus _APART. Its unit is an
# image's squared distance from its mean.
_CHANCE, _APART = 1.5, 0.1
_MAX_MEANS = 8
# A mean's own spread is weighed against that of all, which counts as this many images.
_PRIOR_IMAGES = 10


class Means(NamedTuple):
    rows_G: Tensor
    """The mean into which each batch went."""
    classes_R: Tensor
    aliases_R: Tensor
    counts_R: Tensor
    means_RD: Tensor
    spreads_R: Tensor
    """The expected squared distance of an image from its true mean."""
    covariance_DD: Tensor
    degrees: int

    def first(self, size: int) -> Means:
        """Those of the leading features alone."""
        return self._replace(means_RD=self.means_RD[:, :size], covariance_DD=self.covariance_DD[:size, :size])


def typical_variance(covariance_DD: Tensor, means_RD: Tensor) -> float:
    """The mean of Σ's eigenvalues. With one image a class, or only copies, half the spread of the means stands in."""
    within, between = float(covariance_DD.diagonal().mean()), float(means_RD.var(0, correction=0).mean())
    return within if within > 1e-6 * between + 1e-14 else between / 2 + 1e-8


def unseen_distance(seen: float, degrees: int, most: float) -> float:
    """Σ fits the images that it came from. Generalised cross-validation turns their distance into that of others.

    Args:
        most: The distance under the shrinkage alone, which is all there is if Σ is zero.
    """
    return min(seen / (1 - seen / degrees), most) if 1e-3 < seen < degrees else most


def pool(statistics: ClassStatistics) -> Means:
    batches = statistics.batches
    counts_G, means_GD = batches.counts_G, batches.means_GD
    firsts_R, rows_G = _leaders(statistics).unique(return_inverse=True)
    counts_R = torch.zeros(len(firsts_R)).index_add(0, rows_G, counts_G)
    means_RD, squares_G, scatter_DD = means_GD[firsts_R], batches.squares_G, statistics.scatter_DD
    shared = torch.nonzero(counts_R[rows_G] > counts_G)[:, 0]
    if len(shared):
        rows, counts = rows_G[shared], counts_G[shared, None]
        means_RD.index_add_(0, rows, (means_GD[shared] - means_RD[rows]) * counts / counts_R[rows, None])
        offsets = (means_GD[shared] - means_RD[rows]) * counts.sqrt()
        squares_G, scatter_DD = (
            squares_G.index_add(0, shared, offsets.square().sum(1)),
            scatter_DD + offsets.mT @ offsets,
        )
    degrees = int(statistics.degrees) + len(rows_G) - len(firsts_R)
    covariance_DD = scatter_DD / max(degrees, 1)
    usual = typical_variance(covariance_DD, means_RD) * means_RD.shape[1]
    squares_R = torch.zeros(len(firsts_R)).index_add(0, rows_G, squares_G)
    spreads_R = (squares_R + _PRIOR_IMAGES * usual) / (counts_R - 1 + _PRIOR_IMAGES)
    classes_R, aliases_R = batches.classes_G[firsts_R], batches.aliases_G[firsts_R]
    return Means(rows_G, classes_R, aliases_R, counts_R, means_RD, spreads_R, covariance_DD, degrees)


def _leaders(statistics: ClassStatistics) -> Tensor:
    """For each batch, the first of those that it is pooled with."""
    classes_G, counts_G = statistics.batches.classes_G, statistics.batches.independent_G
    leaders_G = torch.arange(len(classes_G))
    shared = torch.nonzero(classes_G.bincount()[classes_G] > 1)[:, 0]
    if not len(shared):
        return leaders_G
    pools: dict[int, dict[int, tuple[Tensor, float]]] = {}
    for batch, mean_D in zip(shared.tolist(), _whitened(statistics, shared), strict=True):
        own, count = pools.setdefault(int(classes_G[batch]), {}), float(counts_G[batch])
        excess = {
            leader: float((mean_D - other_D).square().sum()) - _CHANCE * (1 / count + 1 / others)
            for leader, (other_D, others) in own.items()
        }
        leader = min(excess, key=excess.__getitem__, default=batch)
        if not own or (excess[leader] > _APART and len(own) < _MAX_MEANS):
            own[batch] = mean_D, count
        else:
            other_D, others = own[leader]
            leaders_G[batch], own[leader] = leader, (other_D.lerp(mean_D, count / (count + others)), count + others)
    return leaders_G


def _whitened(statistics: ClassStatistics, batches: Tensor) -> Tensor:
    """These batches' means, in a metric in which an image lies at a squared distance of 1 from its true mean."""
    size, degrees = len(statistics.scatter_DD), int(statistics.degrees)
    covariance_DD = statistics.scatter_DD.double() / max(degrees, 1)
    variance = typical_variance(covariance_DD, statistics.batches.means_GD)
    root_DD, failed = torch.linalg.cholesky_ex(covariance_DD / variance + torch.eye(size))
    require(not failed, "The model's memory is damaged: its scatter is no covariance.")
    seen = size - float(torch.cholesky_inverse(root_DD).trace())
    unit = variance * unseen_distance(seen, degrees, size)
    means_DG = statistics.batches.means_GD[batches].double().mT
    return torch.linalg.solve_triangular(root_DD, means_DG, upper=False).mT / unit**0.5
