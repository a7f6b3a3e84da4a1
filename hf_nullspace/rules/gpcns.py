"""GPCNS: gradient projection in the common null space (Yang, Dong, Zhang, Qi and Zhou, ACM MM 2024).

It needs only each task's final gradient, so it serves any linear or convolution layer. docs/methods/gpcns.md lists
the departures from the paper and its code.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from hf_nullspace.rules.base import Memory
from hf_nullspace.rules.probe import Probe
from hf_nullspace.rules.weighted_basis import BasisRule, ScaledConfig, stored
from hf_nullspace.subspace.spectrum import Spectrum, accumulate, importance, top


@dataclass(frozen=True)
class CommonSpaceConfig(ScaledConfig):
    """The settings that GPCNS shares with its combinations. Those here are the paper's ablations."""

    scaling: bool = True
    """False protects every kept direction in full (Table 2)."""
    norm: Literal["nuclear", "frobenius"] = "nuclear"
    """What a cut keeps the share ε of (Table 5)."""
    cut: bool = True
    """False keeps every nonzero direction (Table 5)."""


@dataclass(frozen=True)
class GPCNSConfig(CommonSpaceConfig):
    history: bool = True
    """False does without H, and takes S and σ from the gradients' own spectrum (Table 3)."""


class CommonSpace(BasisRule):
    """Remembers the Gram matrix K_G of all tasks' final gradients G_t, each projected as it was in its task:

    K_G += G_tᵀ G_t      V_t = top(K_G, ε_t, 1)
    """

    basis_key = "bases/basis"
    config: CommonSpaceConfig

    def measure(self, probe: Probe) -> Mapping[str, Any]:
        return probe.gradients(self.layers, self.config.samples)

    def with_gradient(self, name: str, grad_OI: Tensor) -> Spectrum:
        """K_G after a task whose raw final gradient this is."""
        operator = self.operators().get(name)
        return accumulate(self.spectrum(name, "gradients"), operator(grad_OI) if operator else grad_OI)

    def cut(self, spectrum: Spectrum) -> Spectrum:
        return top(spectrum, self.threshold if self.config.cut else 1, power=1 if self.config.norm == "nuclear" else 2)

    def strength(self, name: str, sigma_K: Tensor) -> Tensor:
        """λ = importance(σ, α), but 1 after the layer's first task."""
        scaled = self.config.scaling and name in self.operators()
        return importance(sigma_K, self.config.alpha) if scaled else torch.ones_like(sigma_K)


class GPCNS(CommonSpace):
    """Also remembers K_H += V_t V_tᵀ, and protects (S, σ) = top(K_H, ε_t, 1); after the first task, S = V_1.

    σ² roughly counts the V_t that contain a direction, so older directions are protected more.
    """

    Config = GPCNSConfig
    config: GPCNSConfig

    def update(self, name: str, measured: Tensor) -> Memory:
        gradients = self.with_gradient(name, measured)
        bases = kept = self.cut(gradients)
        if self.config.history and name in self.operators():
            bases = accumulate(self.spectrum(name, "bases"), kept.basis_IK.mT)
            kept = self.cut(bases)
        elif self.config.history:
            bases = Spectrum(kept.basis_IK, torch.ones_like(kept.sigma_K))
        return stored("gradients", gradients) | stored("bases", bases) | {"strength": self.strength(name, kept.sigma_K)}
