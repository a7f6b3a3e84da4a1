"""What stands in for old images: a mean for each class in each task, and one covariance that all of them share.

A *batch* is one task's images of one class. Batches are never mixed here, so any of them can be taken back.

Shapes: N images, G batches, K directions, D the features' size. All on the CPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Images at a time, so that no step copies all the features.
CHUNK = 4096
# The leading directions of each task's scatter that are kept apart. Mixed-up labels put their harm into a few.
_DIRECTIONS = 16
NO_TASK = -1
"""The task of what an earlier format pooled over several."""


class Batches(NamedTuple):
    classes_G: Tensor
    tasks_G: Tensor
    aliases_G: Tensor
    """Which former class's prompt describes the batch, if it came by a merge, or else −1."""
    counts_G: Tensor
    independent_G: Tensor
    """The number of independent images that the mean is worth, which near-copies do not add to."""
    means_GD: Tensor
    squares_G: Tensor
    """Σ ‖z − μ_g‖² over a batch's images."""


class ClassStatistics(NamedTuple):
    batches: Batches
    scatter_DD: Tensor
    """Σ (z − μ_g)ᵀ (z − μ_g), over all images of all batches."""
    degrees: Tensor
    """The scatter's degrees of freedom: one for each image after its batch's first."""
    directions_KD: Tensor
    """Rows v, whose vᵀ v are the largest parts of single tasks' scatters."""
    direction_tasks_K: Tensor

    @classmethod
    def empty(cls, size: int) -> ClassStatistics:
        ids, values, rows = torch.zeros(0, dtype=torch.long), torch.zeros(0), torch.zeros(0, size)
        batches = Batches(ids, ids, ids, values, values, rows, values)
        return cls(batches, torch.zeros(size, size), torch.zeros(()), rows, ids)

    def add(self, z_ND: Tensor, labels_N: Tensor, task: int, bursts_N: Tensor | None = None) -> ClassStatistics:
        """Add a task's images. Its batches come last, in the order of their classes."""
        classes_G, batches_N, counts_G = labels_N.unique(return_inverse=True, return_counts=True)
        chunks = list(zip(z_ND.split(CHUNK), batches_N.split(CHUNK), strict=True))
        sums_GD = torch.zeros(len(classes_G), z_ND.shape[1], dtype=torch.float64)
        for z_BD, batches_B in chunks:
            sums_GD.index_add_(0, batches_B, z_BD.double())
        means_GD = (sums_GD / counts_G[:, None]).float()
        scatter_DD, squares_G = torch.zeros_like(self.scatter_DD), torch.zeros(len(classes_G))
        for z_BD, batches_B in chunks:
            residuals_BD = z_BD - means_GD[batches_B]
            scatter_DD.addmm_(residuals_BD.mT, residuals_BD)
            squares_G.index_add_(0, batches_B, residuals_BD.square().sum(1))

        sizes_N = torch.ones_like(labels_N) if bursts_N is None else bursts_N.bincount()[bursts_N]
        independent_G = counts_G.square() / torch.zeros_like(counts_G).index_add(0, batches_N, sizes_N)
        ids = (classes_G, torch.full_like(classes_G, task), torch.full_like(classes_G, -1))
        added = Batches(*ids, counts_G.float(), independent_G, means_GD, squares_G)
        degrees = len(z_ND) - len(classes_G)
        # All of a small task's directions would nearly give its images away.
        directions_KD = _leading(scatter_DD, min(_DIRECTIONS, degrees // 2))
        return ClassStatistics(
            Batches(*map(torch.cat, zip(self.batches, added, strict=True))),
            scatter_DD.add_(self.scatter_DD),
            self.degrees + degrees,
            torch.cat([self.directions_KD, directions_KD]),
            torch.cat([self.direction_tasks_K, torch.full((len(directions_KD),), task)]),
        )

    def only(self, kept_G: Tensor) -> ClassStatistics:
        """Without the other batches, nor the directions of a task that has none left. Other scatter has to stay."""
        batches = Batches(*(part[kept_G] for part in self.batches))
        kept_K = torch.isin(self.direction_tasks_K, batches.tasks_G)
        gone_KD = self.directions_KD[~kept_K]
        scatter_DD, degrees = self.scatter_DD - gone_KD.mT @ gone_KD, self.degrees - len(gone_KD)
        return ClassStatistics(batches, scatter_DD, degrees, self.directions_KD[kept_K], self.direction_tasks_K[kept_K])

    def sample(self, batches_N: Tensor, generator: torch.Generator) -> Tensor:
        """Stand-ins for the very images that were added: draws from each batch's Gaussian, given these statistics.

        Given the scatter S of ν Gaussian residuals, one of them is S^½ q, with q the first coordinates of a random
        unit vector in ν dimensions. Such a draw can be left out of the statistics again, as a real image can.
        """
        size, degrees = len(self.scatter_DD), int(self.degrees)
        values_D, vectors_DD = (part.float() for part in torch.linalg.eigh(self.scatter_DD.double()))
        values_K, vectors_DK = values_D.flip(0)[:degrees].clamp(min=0), vectors_DD.flip(1)[:, :degrees]
        noise_NK = torch.randn(len(batches_N), size, generator=generator) @ vectors_DK
        # The other ν − K coordinates count only through their squared length, which is close to its mean.
        q_NK = noise_NK / (noise_NK.square().sum(1, keepdim=True) + degrees - len(values_K)).sqrt()
        spread_N1 = (1 - 1 / self.batches.counts_G[batches_N, None]).sqrt()
        return self.batches.means_GD[batches_N] + spread_N1 * (q_NK * values_K.sqrt()) @ vectors_DK.mT


def _leading(scatter_DD: Tensor, count: int) -> Tensor:
    """Rows V that span about the top eigenvectors, with S − Vᵀ V still a scatter (Nyström's approximation)."""
    scatter_DD, generator = scatter_DD.double(), torch.Generator().manual_seed(0)
    basis_DK = torch.randn(len(scatter_DD), min(count, len(scatter_DD)), generator=generator).double()
    for _ in range(4):
        basis_DK = torch.linalg.qr(scatter_DD @ basis_DK).Q
    image_KD = basis_DK.mT @ scatter_DD
    values_K, vectors_KK = torch.linalg.eigh(image_KD @ basis_DK)
    real_K = values_K > 1e-5 * values_K.sum() + 1e-20
    return ((vectors_KK[:, real_K] / values_K[real_K].sqrt()).mT @ image_KD).float()
