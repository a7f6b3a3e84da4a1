"""What stands in for old images: each class's mean embedding, and one covariance that all classes share.

Shapes: N images, C classes, D the embedding size. All in float64, on the CPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_RIDGE = 0.3


class ClassStatistics(NamedTuple):
    counts_C: Tensor
    means_CD: Tensor
    scatter_DD: Tensor
    """Σ (z − μ_c)ᵀ (z − μ_c), over all images of all classes."""
    degrees: Tensor
    """The scatter's degrees of freedom: one for each image after its class's first."""

    @classmethod
    def empty(cls, size: int) -> "ClassStatistics":
        return cls(*(torch.zeros(shape, dtype=torch.float64) for shape in [(0,), (0, size), (size, size), ()]))

    @property
    def covariance_DD(self) -> Tensor:
        return self.scatter_DD / self.degrees.clamp(min=1)

    def first(self, size: int) -> "ClassStatistics":
        """Those of the leading dimensions alone."""
        return self._replace(means_CD=self.means_CD[:, :size], scatter_DD=self.scatter_DD[:size, :size])

    def add(self, z_ND: Tensor, labels_N: Tensor) -> "ClassStatistics":
        """Add images, of known classes or of new ones, whose ids follow on. Adding in parts equals adding at once."""
        new = max(int(labels_N.max()) + 1 - len(self.counts_C), 0)
        old_counts_C = torch.cat([self.counts_C, self.counts_C.new_zeros(new)])
        old_means_CD = torch.cat([self.means_CD, self.means_CD.new_zeros(new, z_ND.shape[1])])
        counts_C = old_counts_C + labels_N.bincount(minlength=len(old_counts_C))
        means_CD = (old_means_CD * old_counts_C[:, None]).index_add(0, labels_N, z_ND) / counts_C[:, None]
        # The new images' distances from the new means, and how far the old images' mean now lies from them.
        rows = torch.cat([z_ND - means_CD[labels_N], (old_means_CD - means_CD) * old_counts_C[:, None].sqrt()])
        return ClassStatistics(counts_C, means_CD, self.scatter_DD + rows.mT @ rows, self.degrees + len(z_ND) - new)

    def carried(self, before_ND: Tensor, after_ND: Tensor) -> "ClassStatistics":
        """Carry the statistics across a change of the model that moved other images from `before` to `after`.

        With x the centred `before` and Δ the movement, ridge regression fits Δ − Δ̄ ≈ x A. Then

            μ ← μ + Δ̄ + (μ − mean(before)) A          Σ ← (I + A)ᵀ Σ (I + A) + R

        where R is the covariance of the fit's leave-one-out residuals; in-sample ones vanish with few images.
        """
        count, size = before_ND.shape
        centre_D, shift_D = before_ND.mean(0), (after_ND - before_ND).mean(0)
        x_ND, drift_ND = before_ND - centre_D, after_ND - before_ND - shift_D
        gram_DD, identity_DD = x_ND.mT @ x_ND, torch.eye(size, dtype=torch.float64)
        ridge = (_RIDGE * gram_DD.trace() / size).clamp(min=1e-12)
        solved_DN = torch.linalg.solve(gram_DD + ridge * identity_DD, x_ND.mT)
        map_DD = solved_DN @ drift_ND

        leverage_N = 1 / count + (x_ND * solved_DN.mT).sum(1)
        left_ND = (drift_ND - x_ND @ map_DD) / (1 - leverage_N).clamp(min=1e-6)[:, None]
        stretch_DD = identity_DD + map_DD
        return self._replace(
            means_CD=self.means_CD + shift_D + (self.means_CD - centre_D) @ map_DD,
            scatter_DD=stretch_DD.mT @ self.scatter_DD @ stretch_DD + left_ND.mT @ left_ND * (self.degrees / count),
        )

    def sample(self, labels_N: Tensor, generator: torch.Generator) -> Tensor:
        """Stand-ins for the very images that were added: draws from each class's Gaussian, given these statistics.

        Given the scatter S of ν Gaussian residuals, one of them is S^½ q, with q the first coordinates of a random
        unit vector in ν dimensions. Such a draw can be left out of the statistics again, as a real image can.
        """
        size, degrees = len(self.scatter_DD), int(self.degrees)
        values_D, vectors_DD = torch.linalg.eigh(self.scatter_DD)
        values_K, vectors_DK = values_D.flip(0)[:degrees].clamp(min=0), vectors_DD.flip(1)[:, :degrees]
        noise_NK = torch.randn(len(labels_N), size, generator=generator, dtype=torch.float64) @ vectors_DK
        # The other ν − K coordinates count only through their squared length, which is close to its mean.
        q_NK = noise_NK / (noise_NK.square().sum(1, keepdim=True) + degrees - len(values_K)).sqrt()
        spread_N1 = (1 - 1 / self.counts_C[labels_N, None]).sqrt()
        return self.means_CD[labels_N] + spread_N1 * (q_NK * values_K.sqrt()) @ vectors_DK.mT
