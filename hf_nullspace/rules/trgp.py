"""TRGP: trust region gradient projection (Lin, Yang, Fan and Zhang, ICLR 2022).

It protects what GPM protects, and lets each task rescale the protected part of the weights for itself.
docs/methods/gpm.md lists the departures.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_nullspace.backbones.task_scaling import add_scaling
from hf_nullspace.rules.base import Memory
from hf_nullspace.rules.gpm import FeatureConfig
from hf_nullspace.rules.probe import Probe
from hf_nullspace.rules.weighted_basis import BasisRule, blocked
from hf_nullspace.runtime.distributed import from_main
from hf_nullspace.settings import Count, Probability
from hf_nullspace.subspace.spectrum import Spectrum, count_to_reach, split

_REGION_SIZE = 2


@dataclass(frozen=True)
class TrustRegionConfig(FeatureConfig):
    probe_samples: Count = 128
    """The number of examples behind the gradient that chooses a task's trust region."""
    min_overlap: Probability = 0.5
    """An old task joins the region only if more than this share of that gradient's norm lies in its basis."""


@dataclass(frozen=True)
class TRGPConfig(TrustRegionConfig):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_one_rule()


class TrustRegions(BasisRule):
    """Remembers a basis M, and each task's own basis B_j as columns of M. Task t uses the weight

        W + Σ_j W B_j (Q_tj − I) B_jᵀ

    over the two old tasks j with the largest ‖G B_j‖ / ‖G‖, G being a first gradient of the task. The Q train with the
    task and stay in the model, because predicting needs them.
    """

    config: TrustRegionConfig

    def prepare(self, probe: Probe) -> None:
        self.before_task(probe.model)
        self._regions: dict[str, list[int]] = {}
        if self.num_tasks:
            grads = probe.gradients(self.layers, self.config.probe_samples, training=False)
            self._regions = from_main({name: self.region(name, grad_OI) for name, grad_OI in grads.items()})
        for name, region in self._regions.items():
            columns = [self.memory[f"{name}/columns/{task}"] for task in region]
            add_scaling(self.layers[name], self.place.number, self.basis(name, BasisRule.basis_key), columns)

    def region(self, name: str, grad_OI: Tensor) -> list[int]:
        energy_K = (grad_OI @ self.basis(name, BasisRule.basis_key)).square().sum(0)
        norms = [float(energy_K[self.memory[f"{name}/columns/{task}"]].sum().sqrt()) for task in range(self.num_tasks)]
        best = sorted(range(self.num_tasks), key=lambda task: -norms[task])[:_REGION_SIZE]
        return [task for task in best if norms[task] > self.config.min_overlap * float(grad_OI.norm())]

    def with_features(self, name: str, features: Spectrum) -> tuple[Tensor, Memory]:
        """The new M, and the entry of B_t: the strongest of M's columns and of the directions outside it."""
        basis_IK = self.basis(name, BasisRule.basis_key)
        energy_K, rest = split(basis_IK, features)
        scores, order = torch.cat([energy_K, rest.sigma_K**2]).sort(descending=True, stable=True)
        count = self.config.count(features) or count_to_reach(scores, self.threshold, features.trace)
        columns = order[:count].sort().values
        # The chosen new directions are the leading ones of the rest, so their places in the pool are theirs in M.
        new_IK = rest.basis_IK[:, : int((columns >= len(energy_K)).sum())]
        return torch.cat([basis_IK, new_IK], 1), {f"columns/{self.num_tasks}": columns}

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"trust_regions": self._regions}


class TRGP(TrustRegions):
    """S = M and λ = 1."""

    Config = TRGPConfig

    def measure(self, probe: Probe) -> Mapping[str, Spectrum]:
        return probe.inputs(self.layers, self.config.samples)

    def update(self, name: str, measured: Spectrum) -> Memory:
        basis_IK, columns = self.with_features(name, measured)
        return blocked(basis_IK) | columns
