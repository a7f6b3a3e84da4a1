"""CGP: class gradient projection (Chen, Zhang, Song and Gao, ACM MM 2022). It is GPM, class by class.

docs/methods/gpm.md lists the departures.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from hf_nullspace.rules.base import Memory
from hf_nullspace.rules.layers import input_size
from hf_nullspace.rules.probe import Probe, add_inputs, summed_spectrum
from hf_nullspace.rules.weighted_basis import BasisConfig, BasisRule, blocked
from hf_nullspace.runtime.distributed import gathered, total, world_size
from hf_nullspace.settings import Probability
from hf_nullspace.subspace.spectrum import RowSum, Spectrum, grow


@dataclass(frozen=True)
class CGPConfig(BasisConfig):
    """`samples` counts the examples of each class."""

    tau: Probability = 0.5
    """Classes share a Gram matrix if the cosine of their mean inputs is above this, in absolute value."""


class CGP(BasisRule):
    """M ← grow(M, K, ε_t) for each pool of similar classes, with K = XᵀX on their rightly classified examples."""

    Config = CGPConfig
    config: CGPConfig

    def measure(self, probe: Probe) -> Mapping[str, list[Spectrum]]:
        # Classes stay mixed in their batches: batch statistics would take out of a class just what is its own.
        batches = list(probe.batches(None))
        labels = [batch["labels"].cpu() for batch in batches]
        right = [probe.predictions(batch).cpu() == truth for batch, truth in zip(batches, labels, strict=True)]
        classes = torch.cat(gathered(labels)).unique().tolist()
        ever_right = set(torch.cat(gathered([truth[mask] for truth, mask in zip(labels, right, strict=True)])).tolist())

        sums = {name: {c: RowSum(input_size(layer)) for c in classes} for name, layer in self.layers.items()}
        wanted = dict.fromkeys(classes, -(-self.config.samples // world_size()))

        def observe(chosen: dict[int, Tensor], name: str, inputs: Tensor) -> None:
            for class_id, rows in chosen.items():
                add_inputs(sums[name][class_id], self.layers[name], inputs[rows])

        for batch, truth, mask in zip(batches, labels, right, strict=True):
            usable = {c: torch.nonzero((truth == c) & (mask | (c not in ever_right)))[: wanted[c], 0] for c in classes}
            if chosen := {class_id: rows for class_id, rows in usable.items() if len(rows)}:
                probe.watch(self.layers, batch, partial(observe, chosen))
                wanted = {class_id: count - len(usable[class_id]) for class_id, count in wanted.items()}
        return {name: self._pooled(list(sums.pop(name).values())) for name in self.layers}

    def update(self, name: str, measured: list[Spectrum]) -> Memory:
        basis_IK = self.basis(name, self.basis_key)
        for pool in measured:
            basis_IK = grow(basis_IK, pool, self.threshold).basis_IK
        return blocked(basis_IK)

    def _pooled(self, sums: list[RowSum]) -> list[Spectrum]:
        groups = pools(total(torch.stack([part.sum_I for part in sums])), self.config.tau)
        return [Spectrum.of_rows(torch.cat([summed_spectrum(sums[c]).rows() for c in group])) for group in groups]


def pools(prototypes_CI: Tensor, tau: float) -> list[list[int]]:
    """The groups of classes that chains of |cosine| > τ join, in the order of their first classes."""
    unit_CI = nn.functional.normalize(prototypes_CI, dim=1)
    joined_CC = ((unit_CI @ unit_CI.mT).abs() > tau) | torch.eye(len(unit_CI), dtype=torch.bool)
    for _ in range(len(unit_CI).bit_length()):
        joined_CC = joined_CC.float() @ joined_CC.float() > 0
    return [list(group) for group in dict.fromkeys(tuple(row.nonzero()[:, 0].tolist()) for row in joined_CC)]
