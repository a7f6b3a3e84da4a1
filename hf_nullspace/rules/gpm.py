"""GPM (Saha, Garg and Roy, ICLR 2021) and its scaled form SGP (Saha and Roy, AAAI 2023).

Both protect the directions that a layer's inputs took on earlier tasks. docs/methods/gpm.md lists the departures.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import nn

from hf_nullspace.errors import require
from hf_nullspace.rules.base import Memory
from hf_nullspace.rules.probe import Probe
from hf_nullspace.rules.weighted_basis import BasisConfig, BasisRule, ScaledConfig, blocked
from hf_nullspace.settings import NonNegative, Share
from hf_nullspace.subspace.spectrum import Spectrum, grow, importance


@dataclass(frozen=True)
class FeatureConfig(BasisConfig):
    share: Share | None = None
    """A task's basis of features has this share of the layer's directions, in place of the share ε of their energy."""

    def count(self, features: Spectrum) -> int | None:
        return None if self.share is None else math.ceil(round(self.share * len(features.basis_IK), 9))

    def require_one_rule(self) -> None:
        require(
            self.share is None or (self.epsilon, self.epsilon_step) == (BasisConfig.epsilon, BasisConfig.epsilon_step),
            f"epsilon and epsilon_step have no effect while share={self.share}. Set share to null.",
        )


@dataclass(frozen=True)
class GPMConfig(FeatureConfig):
    source: Literal["features", "gradients"] = "features"
    """`gradients` takes the directions from the task's final gradient (Table 4 of the GPCNS paper)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_one_rule()


@dataclass(frozen=True)
class SGPConfig(GPMConfig, ScaledConfig):
    alpha: NonNegative = 10.0


class GPM(BasisRule):
    """M ← grow(M, XᵀX, ε_t), with X the layer's inputs on a sample of the task. S = M and λ = 1."""

    Config: ClassVar[type] = GPMConfig
    config: GPMConfig

    def measure(self, probe: Probe) -> Mapping[str, Spectrum]:
        if self.config.source == "features":
            return probe.inputs(self.layers, self.config.samples)
        operators, grads = self.operators(), probe.gradients(self.layers, self.config.samples)
        return {name: Spectrum.of_rows(operators[name](G) if name in operators else G) for name, G in grads.items()}

    def update(self, name: str, measured: Spectrum) -> Memory:
        return blocked(self.grown(name, measured).basis_IK)

    def grown(self, name: str, features: Spectrum) -> Spectrum:
        return grow(self.basis(name, self.basis_key), features, self.threshold, self.config.count(features))


class SGP(GPM):
    """GPM's M, with λ ← min(1, λ + importance(σ, α)), where σ is the task's along each column. A new λ starts at 0."""

    Config = SGPConfig
    config: SGPConfig

    def update(self, name: str, measured: Spectrum) -> Memory:
        basis_IK, sigma_K = self.grown(name, measured)
        old_K = self.vector(name, "strength")
        strength_K = nn.functional.pad(old_K, (0, len(sigma_K) - len(old_K))) + importance(sigma_K, self.config.alpha)
        return {self.basis_key: basis_IK, "strength": strength_K.clamp(max=1)}
