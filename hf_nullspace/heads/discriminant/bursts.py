"""Near-copies, such as the frames of one burst. A held-out image whose twin was learned proves nothing.

Two images of a class are near-copies if they are close both in their features and in their coarse colours, compared
with the task's other pairs. Features alone cannot tell a second frame of one road sign from another such sign.

Shapes: N images, D the features' size, P colours.
"""

import torch
from torch import Tensor

# Clusters join up to this mean distance, where that of a class's farther pairs is 1.
_NEAR = 0.28
# If each class is one burst, its own pairs are no yardstick for colours, and other classes' count, up to this factor.
_MAX_WIDENING = 8
# Images of a class are compared within runs of this many, so that the time grows no faster than their number.
_RUN = 512


def find_bursts(z_ND: Tensor, colours_NP: Tensor, labels_N: Tensor) -> Tensor:
    """For each image, the index of one image of its burst, which is itself if it has no near-copy."""
    from scipy.cluster.hierarchy import fcluster, linkage

    bursts_N = torch.arange(len(labels_N))
    classes = labels_N.argsort(stable=True).split(labels_N.unique(return_counts=True)[1].tolist())
    runs = [run for images in classes for run in images.tensor_split(-(-len(images) // _RUN)) if len(run) > 1]
    if not runs:
        return bursts_N

    def usual(x_NX: Tensor) -> float:
        sampled = runs[:: len(runs) // 100 + 1]
        return float(
            torch.stack([_squared(x_NX[run[:: len(run) // 128 + 1]]).quantile(0.75) for run in sampled]).median()
        )

    within, across = usual(colours_NP), float(_squared(colours_NP[:: len(colours_NP) // 256 + 1]).median())
    unit = max(usual(z_ND) * max(within, min(across, _MAX_WIDENING * within)), 1e-24)
    for run in runs:
        distances = (_squared(z_ND[run]) * _squared(colours_NP[run]) / unit).sqrt()
        if distances.min() <= _NEAR:
            clusters = torch.from_numpy(fcluster(linkage(distances.numpy(), "average"), _NEAR, "distance")).long()
            bursts_N[run] = run.new_zeros(len(run) + 1).scatter_reduce(0, clusters, run, "amax")[clusters]
    return bursts_N


def _squared(x_NX: Tensor) -> Tensor:
    return torch.pdist(x_NX).square()


def take_bursts(
    bursts_N: Tensor, labels_N: Tensor, wanted_C: Tensor, most_C: Tensor, generator: torch.Generator
) -> Tensor:
    """A mask of random whole bursts: of each class, until they have `wanted_C` images, but never over `most_C`."""
    _, bursts_N, sizes_B = bursts_N.unique(return_inverse=True, return_counts=True)
    labels_B = torch.zeros_like(sizes_B).scatter(0, bursts_N, labels_N)
    sizes_B = sizes_B * (sizes_B <= most_C[labels_B])
    order_B = torch.randperm(len(sizes_B), generator=generator)
    order_B = order_B[labels_B[order_B].argsort(stable=True)]
    totals_C = sizes_B.new_zeros(len(most_C)).index_add(0, labels_B, sizes_B)
    ends_B = sizes_B[order_B].cumsum(0)[order_B.argsort()] - (totals_C.cumsum(0) - totals_C)[labels_B]
    return ((sizes_B > 0) & (ends_B - sizes_B < wanted_C[labels_B]) & (ends_B <= most_C[labels_B]))[bursts_N]
