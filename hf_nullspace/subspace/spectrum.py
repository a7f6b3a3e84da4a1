"""Gram matrices in factored form, and the rules that choose and weigh their directions. All in float64."""

from typing import NamedTuple

import torch
from torch import Tensor

# Eigenvalues under this share of the trace are rounding error.
_FLOOR = 1e-12
_SKETCH = 160


class Spectrum(NamedTuple):
    """The Gram matrix K = U diag(σ²) Uᵀ, as its nonzero directions, strongest first.

    This takes I × rank numbers where K takes I × I, and a task's gradient has a low rank.
    """

    basis_IK: Tensor
    sigma_K: Tensor

    @classmethod
    def empty(cls, size: int) -> Spectrum:
        return cls(torch.zeros(size, 0, dtype=torch.float64), torch.zeros(0, dtype=torch.float64))

    @classmethod
    def of_gram(cls, gram_II: Tensor, trace: float = 0.0) -> Spectrum:
        """`trace` is that of a larger matrix of which this is a part, and whose rounding error it carries."""
        values_I, vectors_II = torch.linalg.eigh(gram_II.double())
        kept_I = values_I > _FLOOR * values_I.sum().clamp(min=trace)
        return cls(vectors_II[:, kept_I].flip(1), values_I[kept_I].flip(0).sqrt())

    @classmethod
    def of_rows(cls, rows_NI: Tensor, trace: float = 0.0) -> Spectrum:
        """The spectrum of ZᵀZ. With fewer rows than columns it comes from the smaller ZZᵀ, as u_i ∝ Zᵀw_i."""
        rows_NI = rows_NI.double()
        if rows_NI.shape[0] >= rows_NI.shape[1]:
            return cls.of_gram(rows_NI.mT @ rows_NI, trace)
        left_NK, sigma_K = cls.of_gram(rows_NI @ rows_NI.mT, trace)
        # Dividing by σ would leave the weakest directions visibly out of square; QR does not.
        return cls(torch.linalg.qr(rows_NI.mT @ left_NK).Q, sigma_K)

    @property
    def trace(self) -> float:
        return float(self.sigma_K.square().sum())

    def leading(self, count: int) -> Spectrum:
        return Spectrum(self.basis_IK[:, :count], self.sigma_K[:count])

    def rows(self) -> Tensor:
        """The factor diag(σ) Uᵀ, whose Gram matrix is K."""
        return (self.basis_IK * self.sigma_K).mT


def in_float64(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).double()  # MPS has no float64


class RowSum:
    """Σ zᵀz over rows z that come in batches, on their device. It keeps the rows themselves while they are few.

    Args:
        rough: Take each batch's product in float32, which is twice as fast, and blurs the Gram matrix's rank.
    """

    def __init__(self, size: int, rough: bool = False) -> None:
        self.sum_I, self._rough = torch.zeros(size, dtype=torch.float64), rough
        self._rows = [torch.zeros(0, size, dtype=torch.float64)]
        self._gram_II: Tensor | None = None

    def add(self, rows_NI: Tensor) -> None:
        rows_NI = rows_NI.float() if self._rough else in_float64(rows_NI)
        self.sum_I += rows_NI.sum(0).cpu()
        if self._gram_II is not None and self._rough:
            self._gram_II += in_float64(rows_NI.mT @ rows_NI)
        elif self._gram_II is not None:
            self._gram_II.addmm_(rows_NI.mT, rows_NI)
        elif not self._rough and sum(map(len, self._rows)) + len(rows_NI) < len(self.sum_I):
            self._rows.append(rows_NI.to("cpu", copy=True))
        else:
            rows_NI = torch.cat([torch.cat(self._rows).to(rows_NI), rows_NI])
            self._gram_II = in_float64(rows_NI.mT @ rows_NI)

    def gram(self) -> Tensor:
        return torch.cat(self._rows).mT @ torch.cat(self._rows) if self._gram_II is None else self._gram_II

    def spectrum(self) -> Spectrum:
        if self._gram_II is None:
            return Spectrum.of_rows(torch.cat(self._rows))
        return Spectrum(*(part.cpu() for part in Spectrum.of_gram(self._gram_II)))


def accumulate(spectrum: Spectrum, rows_NI: Tensor) -> Spectrum:
    """K + ZᵀZ, where the rows of Z are inputs, a gradient or a transposed basis."""
    return Spectrum.of_rows(torch.cat([spectrum.rows(), _compressed(rows_NI.double())]))


def _compressed(rows_NI: Tensor) -> Tensor:
    """Fewer rows with the same Gram matrix, if a random sketch finds that these have a low rank.

    A wide layer's gradient has thousands of rows, and at most the rank of its batch.
    """
    if min(rows_NI.shape) < 4 * _SKETCH:
        return rows_NI
    sketch_IK = torch.randn(rows_NI.shape[1], _SKETCH, generator=torch.Generator().manual_seed(0)).to(rows_NI)
    few_KI = torch.linalg.qr(rows_NI @ sketch_IK).Q.mT @ rows_NI
    whole = rows_NI.square().sum()
    return few_KI if whole - few_KI.square().sum() <= _FLOOR * whole else rows_NI


def top(spectrum: Spectrum, threshold: float, power: int) -> Spectrum:
    """The fewest leading directions with Σ_{i≤k} σ_i^p ≥ ε · Σ_i σ_i^p.

    Args:
        threshold: ε. At 1 or more, every nonzero direction is kept.
        power: p; 2 measures energy and 1 the nuclear norm.
    """
    if threshold >= 1:
        return spectrum
    mass_K = spectrum.sigma_K**power
    return spectrum.leading(count_to_reach(mass_K, threshold, float(mass_K.sum())))


def count_to_reach(mass_K: Tensor, threshold: float, whole: float, start: float = 0.0) -> int:
    """The smallest k ≥ 0 with start + Σ_{i≤k} mass_i ≥ ε · whole; all of them at ε ≥ 1, or if they fall short."""
    if threshold >= 1:
        return len(mass_K)
    # The margin keeps a sum that reaches ε exactly from missing it by a rounding error.
    return int((start + mass_K.cumsum(0) - mass_K < (threshold - _FLOOR) * whole).sum())


def split(basis_IK: Tensor, spectrum: Spectrum) -> tuple[Tensor, Spectrum]:
    """The energy d_j = m_jᵀ K m_j along each column of M, and the spectrum of the rest, (I − MMᵀ) K (I − MMᵀ)."""
    rows_NI = spectrum.rows()
    inside_NK = rows_NI @ basis_IK
    rest = Spectrum.of_rows(rows_NI - inside_NK @ basis_IK.mT, spectrum.trace)
    rest = rest.leading(basis_IK.shape[0] - basis_IK.shape[1])
    # A weak direction's rounding error lies partly along M.
    outside_IK = torch.linalg.qr(rest.basis_IK - basis_IK @ (basis_IK.mT @ rest.basis_IK)).Q
    return inside_NK.square().sum(0), Spectrum(outside_IK, rest.sigma_K)


def grow(basis_IK: Tensor, spectrum: Spectrum, threshold: float, count: int | None = None) -> Spectrum:
    """M, followed by the fewest leading directions outside it with which it holds the share ε of K's trace.

    The result's σ is K's along each column, and so is not sorted.

    Args:
        count: Append this many directions instead, or as many as there are.
    """
    energy_K, rest = split(basis_IK, spectrum)
    if count is None:
        count = count_to_reach(rest.sigma_K**2, threshold, spectrum.trace, float(energy_K.sum()))
    new = rest.leading(count)
    return Spectrum(torch.cat([basis_IK, new.basis_IK], 1), torch.cat([energy_K.sqrt(), new.sigma_K]))


def importance(sigma_K: Tensor, alpha: float) -> Tensor:
    """λ_i = (α + 1) σ_i / (α σ_i + max σ): σ / max σ at α = 0, and 1 as α grows."""
    if not sigma_K.any():
        return sigma_K
    ratio_K = sigma_K / sigma_K.max()
    return (alpha + 1) * ratio_K / (alpha * ratio_K + 1)
