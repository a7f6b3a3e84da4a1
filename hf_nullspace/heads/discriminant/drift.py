"""Carrying class statistics across a change of the model, which is seen only on other images.

With x those images' centred features before the change and Δ their movement, ridge regression fits Δ − Δ̄ ≈ x A. Then

    μ ← μ + Δ̄ + (μ − mean(before)) A          Σ ← (I + A)ᵀ Σ (I + A) + R

where R is the covariance of the fit's leave-one-out residuals; in-sample ones vanish with few images. The ridge is the
one whose residuals are smallest.

Shapes: N images, S of them for the residuals, K directions in which they vary, D the features' size.
"""

import torch
from torch import Tensor

from hf_nullspace.heads.discriminant.statistics import CHUNK, ClassStatistics

# In units of the mean eigenvalue of xᵀ x. Old classes lie outside the fit's images, which makes less than 1 unsafe.
RIDGES = (1.0, 3.0, 10.0, 30.0, 100.0)
_FOR_RIDGE = 512


def carried(statistics: ClassStatistics, before_ND: Tensor, after_ND: Tensor) -> ClassStatistics:
    if not len(statistics.batches.counts_G):
        return statistics
    count, size = before_ND.shape
    centre_D = before_ND.mean(0)
    shift_D = after_ND.mean(0) - centre_D

    def centred(rows: slice) -> tuple[Tensor, Tensor]:
        return before_ND[rows] - centre_D, after_ND[rows] - before_ND[rows] - shift_D

    chunks = [slice(start, start + CHUNK) for start in range(0, count, CHUNK)]
    gram_DD, cross_DD = torch.zeros(2, size, size)
    for x_BD, drift_BD in map(centred, chunks):
        gram_DD.addmm_(x_BD.mT, x_BD)
        cross_DD.addmm_(x_BD.mT, drift_BD)
    if count < size:  # the same, and cheaper
        axes_DK, roots_K, _ = torch.linalg.svd((before_ND - centre_D).double().mT, full_matrices=False)
        values_K = roots_K.square()
    else:
        values_K, axes_DK = torch.linalg.eigh(gram_DD.double())
    values_K, axes_DK = values_K.float(), axes_DK.float()
    cross_KD, unit = axes_DK.mT @ cross_DD, (gram_DD.trace() / size).clamp(min=1e-12)

    def left_out(rows: slice, ridge: float) -> Tensor:
        x_SD, drift_SD = centred(rows)
        x_SK = x_SD @ axes_DK
        solved_SK = x_SK / (values_K + ridge * unit)
        leverage_S = 1 / count + (solved_SK * x_SK).sum(1)
        return (drift_SD - solved_SK @ cross_KD) / (1 - leverage_S).clamp(min=1e-6)[:, None]

    sample = slice(None, None, count // _FOR_RIDGE + 1)
    ridge = min(RIDGES, key=lambda ridge: float(left_out(sample, ridge).square().sum()))
    map_DD = axes_DK / (values_K + ridge * unit) @ cross_KD
    stretch_DD = torch.eye(size) + map_DD
    scatter_DD = stretch_DD.mT @ statistics.scatter_DD @ stretch_DD
    for rows in chunks:
        left_BD = left_out(rows, ridge)
        scatter_DD.addmm_(left_BD.mT, left_BD, alpha=float(statistics.degrees) / count)

    batches, growth = statistics.batches, scatter_DD.trace() / statistics.scatter_DD.trace().clamp(min=1e-20)
    means_GD = batches.means_GD + shift_D + (batches.means_GD - centre_D) @ map_DD
    return statistics._replace(
        batches=batches._replace(means_GD=means_GD, squares_G=batches.squares_G * growth),
        scatter_DD=scatter_DD,
        directions_KD=statistics.directions_KD @ stretch_DD,
    )
