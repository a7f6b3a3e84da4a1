"""GPCNS joined with GPM, SGP and TRGP: one basis from both the gradients and the features of earlier tasks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from hf_nullspace.rules.base import Memory
from hf_nullspace.rules.gpcns import CommonSpace, CommonSpaceConfig
from hf_nullspace.rules.gpm import FeatureConfig
from hf_nullspace.rules.probe import Probe
from hf_nullspace.rules.trgp import TrustRegionConfig, TrustRegions
from hf_nullspace.rules.weighted_basis import BasisRule, stored
from hf_nullspace.settings import Count, NonNegative
from hf_nullspace.subspace.spectrum import Spectrum, accumulate, top


@dataclass(frozen=True)
class SGPWithGPCNSConfig(CommonSpaceConfig, FeatureConfig):
    alpha: NonNegative = 1.5
    feature_samples: Count = 128
    """The number of examples whose features are measured; `samples` is that of the gradient."""


@dataclass(frozen=True)
class GPMWithGPCNSConfig(SGPWithGPCNSConfig):
    scaling: bool = False


@dataclass(frozen=True)
class TRGPWithGPCNSConfig(SGPWithGPCNSConfig, TrustRegionConfig):
    alpha: NonNegative = 4.5


class SGPWithGPCNS(CommonSpace):
    """(S, σ) = top(V_t V_tᵀ + K_F, ε_t, 1), where K_F = Σ_t U_t U_tᵀ and U_t = top(XᵀX, ε_t, 2) is a task's basis."""

    Config: ClassVar[type] = SGPWithGPCNSConfig
    config: SGPWithGPCNSConfig

    def measure(self, probe: Probe) -> Mapping[str, tuple[Tensor, Spectrum]]:
        grads, features = super().measure(probe), probe.inputs(self.layers, self.config.feature_samples)
        return {name: (grads[name], features[name]) for name in self.layers}

    def update(self, name: str, measured: tuple[Tensor, Spectrum]) -> Memory:
        gradients = self.with_gradient(name, measured[0])
        features, entries = self.feature_gram(name, measured[1])
        basis_IK, sigma_K = self.cut(accumulate(features, self.cut(gradients).basis_IK.mT))
        protected = {self.basis_key: basis_IK, "strength": self.strength(name, sigma_K)}
        return stored("gradients", gradients) | entries | protected

    def feature_gram(self, name: str, features: Spectrum) -> tuple[Spectrum, Memory]:
        """K_F with this task's features in it, and the entries that remember it."""
        count = self.config.count(features)
        own = features.leading(count) if count else top(features, self.threshold, power=2)
        gram = accumulate(self.spectrum(name, "features"), own.basis_IK.mT)
        return gram, stored("features", gram)


class GPMWithGPCNS(SGPWithGPCNS):
    """The same, with λ = 1."""

    Config = GPMWithGPCNSConfig


class TRGPWithGPCNS(SGPWithGPCNS, TrustRegions):
    """K_F = MMᵀ, for TRGP's M."""

    Config = TRGPWithGPCNSConfig
    config: TRGPWithGPCNSConfig

    def feature_gram(self, name: str, features: Spectrum) -> tuple[Spectrum, Memory]:
        basis_IK, columns = self.with_features(name, features)
        gram = Spectrum(basis_IK, torch.ones(basis_IK.shape[1], dtype=torch.float64))
        return gram, {BasisRule.basis_key: basis_IK, **columns}
