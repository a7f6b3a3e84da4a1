"""Projectors, and the one piece of code that applies them."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Side = Literal["input", "output"]
Moment = Literal["gradient", "update"]


@dataclass(frozen=True, eq=False)
class Dense:
    """Any square matrix P; it need not be symmetric."""

    matrix_II: Tensor

    def __call__(self, rows_NI: Tensor) -> Tensor:
        return rows_NI @ self.matrix_II

    def to(self, device: torch.device, dtype: torch.dtype) -> Dense:
        return Dense(self.matrix_II.to(device, dtype))


@dataclass(frozen=True, eq=False)
class Thin:
    """P = I − S diag(λ) Sᵀ, applied without forming it. λ = 1 blocks a direction and λ = 0 leaves it free."""

    basis_IK: Tensor
    strength_K: Tensor

    def __call__(self, rows_NI: Tensor) -> Tensor:
        return torch.addmm(rows_NI, (rows_NI @ self.basis_IK) * self.strength_K, self.basis_IK.mT, alpha=-1)

    def to(self, device: torch.device, dtype: torch.dtype) -> Thin:
        return Thin(self.basis_IK.to(device, dtype), self.strength_K.to(device, dtype))

    @property
    def blocks_everything(self) -> bool:
        return self.basis_IK.shape[0] == self.basis_IK.shape[1] and bool((self.strength_K == 1).all())

    def cheapest(self) -> Operator:
        """The same operator in the form that costs least: two thin products win only while K < I / 2."""
        size, rank = self.basis_IK.shape
        if self.blocks_everything:
            return Dense(self.basis_IK.new_zeros(size, size))  # exactly, where I − SSᵀ leaves rounding error
        return self if 2 * rank < size else Dense(self(torch.eye(size).to(self.basis_IK)))


@dataclass(frozen=True, eq=False)
class Hard:
    """P = I − S Sᵀ, which blocks S, or P = S Sᵀ, which leaves only S free."""

    basis_IK: Tensor
    blocks: bool

    @classmethod
    def blocking(cls, basis_IK: Tensor) -> Hard:
        """By the narrower of this basis and its complement, so that it never costs more than a dense P."""
        size, rank = basis_IK.shape
        if 2 * rank <= size:
            return cls(basis_IK, True)
        return cls(torch.linalg.qr(basis_IK, "complete").Q[:, rank:], False)

    def __call__(self, rows_NI: Tensor) -> Tensor:
        along_NI = linear(linear(rows_NI, self.basis_IK.mT), self.basis_IK)
        return torch.sub(rows_NI, along_NI, out=along_NI) if self.blocks else along_NI

    def to(self, device: torch.device, dtype: torch.dtype) -> Hard:
        return Hard(self.basis_IK.to(device, dtype).contiguous(), self.blocks)


Operator = Dense | Thin | Hard


def linear(rows_NI: Tensor, weight_OI: Tensor) -> Tensor:
    """X Wᵀ. On a CPU, oneDNN forms it in up to half the time of torch's default library."""
    fits = rows_NI.is_cpu and rows_NI.dtype == torch.float32 and weight_OI.numel()
    if fits and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(rows_NI.contiguous(), weight_OI.contiguous(), None, "none", [], "")
    return rows_NI @ weight_OI.mT


@dataclass(frozen=True, eq=False)
class Projector:
    """What happens to a change G of one weight: G ← scale · G P on the input side, scale · Pᵀ G on the output side.

    The moment says which change that is: the gradient before the optimiser sees it, or the optimiser's finished
    update. Adam's per-element scaling and weight decay both carry a projected gradient back out of the subspace.
    """

    weight: Tensor
    operator: Operator
    moment: Moment
    side: Side = "input"
    scale: float = 1.0

    def transposed(self) -> Projector:
        """For a weight that is held as inputs by outputs."""
        return replace(self, side="output" if self.side == "input" else "input")


def project(projectors: Sequence[Projector], changes: Sequence[Tensor]) -> list[Tensor]:
    """Apply each projector to its change. Changes that share an operator go through it in one product."""
    groups: dict[Operator, list[int]] = defaultdict(list)
    for index, projector in enumerate(projectors):
        groups[projector.operator].append(index)

    blocks = [_oriented(change.flatten(1), p.side) for p, change in zip(projectors, changes, strict=True)]
    rows = {op: torch.cat([blocks[i] for i in own]) if len(own) > 1 else blocks[own[0]] for op, own in groups.items()}
    done = {} if not changes or changes[0].is_cpu else thin_products(rows)
    results = list(changes)
    for operator, indices in groups.items():
        stacked_NI = done[operator] if operator in done else operator(rows[operator])
        for index, block in zip(indices, stacked_NI.split([len(blocks[i]) for i in indices]), strict=True):
            results[index] = _oriented(block, projectors[index].side).reshape(changes[index].shape)
    if scaled := [index for index, projector in enumerate(projectors) if projector.scale != 1]:
        torch._foreach_mul_([results[index] for index in scaled], [projectors[index].scale for index in scaled])
    return results


def thin_products(rows: Mapping[Operator, Tensor]) -> dict[Operator, Tensor]:
    """Thin operators of one shape, applied in one batch. On a GPU a LoRA's products take less than their launches."""
    alike: dict[Hashable, list[Thin]] = defaultdict(list)
    for operator, rows_NI in rows.items():
        if isinstance(operator, Thin):
            alike[operator.basis_IK.shape, rows_NI.shape, rows_NI.dtype, rows_NI.device].append(operator)
    done: dict[Operator, Tensor] = {}
    for operators in (operators for operators in alike.values() if len(operators) > 1):
        parts = ((rows[operator], operator.basis_IK, operator.strength_K) for operator in operators)
        rows_GNI, basis_GIK, strength_GK = map(torch.stack, zip(*parts, strict=True))
        along_GNK = (rows_GNI @ basis_GIK) * strength_GK[:, None]
        done.update(zip(operators, rows_GNI.baddbmm_(along_GNK, basis_GIK.mT, alpha=-1), strict=True))
    return done


def _oriented(matrix: Tensor, side: Side) -> Tensor:
    return matrix if side == "input" else matrix.mT
