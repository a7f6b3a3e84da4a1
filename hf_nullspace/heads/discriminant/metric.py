"""Distances from the means in Σ′ = Σ + shrinkage · (tr Σ / d) · I, for new images and for those in the statistics.

A mean's score is (−½ ‖z − μ‖² + ½ t / n) / t, where t is the expected squared distance of an unseen image from its
true mean. A mean of n images lies t / n further from every image than the true one does; without that term a class
would lose by being small. The part that is quadratic in z is the same for all means, so the scores are linear.

Shapes: N trial images, in B bursts of M; R means; D the features' size.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_nullspace.heads.discriminant.pooling import Means, typical_variance, unseen_distance


class Trials(NamedTuple):
    """Images that are in the statistics. Each is scored without its burst."""

    z_ND: Tensor
    batches_N: Tensor
    bursts_N: Tensor

    def only(self, kept_N: Tensor) -> Trials:
        return Trials(*(part[kept_N] for part in self))

    def by_size(self) -> list[Tensor]:
        """The images' indices as one B × M matrix for each size of burst."""
        _, bursts_N, sizes = self.bursts_N.unique(return_inverse=True, return_counts=True)
        order_N = bursts_N.argsort(stable=True)
        return [order_N[sizes[bursts_N[order_N]] == size].view(-1, size) for size in sizes.unique().tolist()]


class Metric:
    """It works on Σ's own axes, so that one decomposition serves every shrinkage."""

    def __init__(self, means: Means) -> None:
        self.means, self.centre_D = means, means.means_RD.mean(0)
        values_D, axes_DD = torch.linalg.eigh(means.covariance_DD.double())
        self.values_D, self.axes_DD = values_D.clamp(min=0), axes_DD.float()
        self.variance = typical_variance(means.covariance_DD, means.means_RD)
        self.means_RD = self.turned(means.means_RD)

    def turned(self, z_ND: Tensor) -> Tensor:
        return (z_ND[:, : len(self.centre_D)] - self.centre_D) @ self.axes_DD

    def linear(self, shrinkage: float) -> tuple[Tensor, Tensor]:
        """The weight and the bias that give each mean's score."""
        precision_D, t = self._precision(shrinkage)
        weight_RD = self.means_RD * (precision_D / t)
        bias_R = (1 / self.means.counts_R - torch.linalg.vecdot(weight_RD, self.means_RD)) / 2
        weight_RD = weight_RD @ self.axes_DD.mT
        return weight_RD, bias_R - weight_RD @ self.centre_D

    def left_out(self, shrinkage: float, turned_ND: Tensor, rows_N: Tensor, bursts: list[Tensor]) -> Tensor:
        """Each image's scores after taking its burst out of its mean and, by Woodbury's identity, out of Σ.

        With E the whitened residuals of a burst, n its mean's count and ν the degrees of freedom, the squared length
        of any v grows by ‖U v‖², where Uᵀ U = Eᵀ (ν (I − 1 1ᵀ / n) − E Eᵀ)⁻¹ E.
        """
        precision_D, t = self._precision(shrinkage)
        counts_R, degrees = self.means.counts_R, max(self.means.degrees, 1)
        z_ND, means_RD = turned_ND * precision_D.sqrt(), self.means_RD * precision_D.sqrt()
        lengths_R = torch.linalg.vecdot(means_RD, means_RD) - t / counts_R
        distances_NR = (z_ND.square().sum(1, keepdim=True) + lengths_R).addmm_(z_ND, means_RD.mT, alpha=-2)
        for images_BM in bursts:
            size, own_B = images_BM.shape[1], rows_N[images_BM[:, 0]]
            z_BMD, counts_B11 = z_ND[images_BM], counts_R[own_B, None, None]
            residuals_BMD = z_BMD - means_RD[own_B, None]
            inner_BMM = degrees * (torch.eye(size) - 1 / counts_B11) - residuals_BMD @ residuals_BMD.mT
            values_BM, vectors_BMM = torch.linalg.eigh(inner_BMM)
            u_BMD = (vectors_BMM / values_BM.clamp(min=1e-6 * degrees).sqrt()[:, None]).mT @ residuals_BMD
            images_BMM, rivals_BMR = z_BMD @ u_BMD.mT, u_BMD @ means_RD.mT
            grown_BMR = images_BMM.square().sum(2, keepdim=True) + rivals_BMR.square().sum(1, keepdim=True)
            distances_NR[images_BM] += grown_BMR.baddbmm_(images_BMM, rivals_BMR, alpha=-2)

            away_BMD = residuals_BMD + residuals_BMD.sum(1, keepdim=True) / (counts_B11 - size)
            own_BM = away_BMD.square().sum(2) + (away_BMD @ u_BMD.mT).square().sum(2)
            distances_NR[images_BM, own_B[:, None]] = own_BM - t / (counts_B11[:, 0] - size)
        return distances_NR.div_(-2 * t)

    def _precision(self, shrinkage: float) -> tuple[Tensor, float]:
        """The diagonal of Σ′⁻¹, and t."""
        precision_D = 1 / (self.values_D + shrinkage * self.variance)
        size, degrees = len(precision_D), self.means.degrees
        # Eigenvalues past Σ's rank are rounding errors, which add up to more than the estimate can bear.
        seen = float((self.values_D * precision_D)[max(size - degrees, 0) :].sum())
        return precision_D.float(), unseen_distance(seen, degrees, size / shrinkage)
