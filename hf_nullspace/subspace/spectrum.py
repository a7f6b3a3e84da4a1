"""Gram matrices in factored form, and the rules that choose and weigh their directions. All in float64."""

from typing import NamedTuple

import torch
from torch import Tensor

# Eigenvalues under this share of the trace are rounding error.
_FLOOR = 1e-12


class Spectrum(NamedTuple):
    """The Gram matrix K = U diag(σ²) Uᵀ, as its nonzero directions, strongest first.

    This takes I × rank numbers where K takes I × I, and a task's gradient has a low rank.
    """

    basis_IK: Tensor
    sigma_K: Tensor

    @classmethod
    def empty(cls, size: int) -> "Spectrum":
        return cls(torch.zeros(size, 0, dtype=torch.float64), torch.zeros(0, dtype=torch.float64))

    @classmethod
    def of_gram(cls, gram_II: Tensor) -> "Spectrum":
        values_I, vectors_II = torch.linalg.eigh(gram_II.double())
        kept_I = values_I > _FLOOR * values_I.sum().clamp(min=0)
        return cls(vectors_II[:, kept_I].flip(1), values_I[kept_I].flip(0).sqrt())

    @classmethod
    def of_rows(cls, rows_NI: Tensor) -> "Spectrum":
        """The spectrum of ZᵀZ. With fewer rows than columns it comes from the smaller ZZᵀ, as u_i ∝ Zᵀw_i."""
        rows_NI = rows_NI.double()
        if rows_NI.shape[0] >= rows_NI.shape[1]:
            return cls.of_gram(rows_NI.mT @ rows_NI)
        left_NK, sigma_K = cls.of_gram(rows_NI @ rows_NI.mT)
        # Dividing by σ would leave the weakest directions visibly out of square; QR does not.
        return cls(torch.linalg.qr(rows_NI.mT @ left_NK).Q, sigma_K)

    def rows(self) -> Tensor:
        """The factor diag(σ) Uᵀ, whose Gram matrix is K."""
        return (self.basis_IK * self.sigma_K).mT


def accumulate(spectrum: Spectrum, rows_NI: Tensor) -> Spectrum:
    """K + ZᵀZ, where the rows of Z are inputs, a gradient or a transposed basis."""
    return Spectrum.of_rows(torch.cat([spectrum.rows(), rows_NI.double()]))


def top(spectrum: Spectrum, threshold: float, power: int) -> Spectrum:
    """The fewest leading directions with Σ_{i≤k} σ_i^p ≥ ε · Σ_i σ_i^p.

    Args:
        threshold: ε. At 1 or more, every nonzero direction is kept.
        power: p; 2 measures energy and 1 the nuclear norm.
    """
    if threshold >= 1:
        return spectrum
    mass_K = spectrum.sigma_K**power
    # The margin keeps a sum that reaches ε exactly from missing it by a rounding error.
    count = int((mass_K.cumsum(0) < (threshold - _FLOOR) * mass_K.sum()).sum()) + 1
    return Spectrum(spectrum.basis_IK[:, :count], spectrum.sigma_K[:count])


def importance(sigma_K: Tensor, alpha: float) -> Tensor:
    """λ_i = (α + 1) σ_i / (α σ_i + max σ): σ / max σ at α = 0, and 1 as α grows."""
    if not len(sigma_K):
        return sigma_K
    ratio_K = sigma_K / sigma_K.max()
    return (alpha + 1) * ratio_K / (alpha * ratio_K + 1)
