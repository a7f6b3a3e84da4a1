"""What the methods share that protect, in each layer, a weighted basis of its inputs."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from hf_nullspace.rules.base import LayerRule, Memory
from hf_nullspace.rules.layers import LayerChoice, input_size
from hf_nullspace.rules.probe import Probe
from hf_nullspace.settings import Count, NonNegative, Share
from hf_nullspace.subspace.projector import Moment, Projector, Thin
from hf_nullspace.subspace.spectrum import Spectrum

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BasisConfig(LayerChoice):
    epsilon: Share = 0.97
    """The share of a spectrum that each cut keeps, when the first task ends."""
    epsilon_step: NonNegative = 0.0
    """Added to `epsilon` with each further task."""
    samples: Count = 128
    """The number of examples on which a task is measured. In a linear layer it bounds the rank."""
    project: Literal["gradient", "update", "both"] = "update"
    """Under plain SGD the gradient and the update are the same, and are the papers' method."""


@dataclass(frozen=True)
class ScaledConfig(BasisConfig):
    alpha: NonNegative = 5.0
    """Larger values protect weak directions more."""


class BasisRule(LayerRule):
    """Multiplies a layer's changes by P = I − S diag(λ) Sᵀ. A subclass says how a task changes S and λ.

    λ is a layer's `strength` in the memory, and S is that many leading columns of its `basis_key`.
    """

    basis_key: ClassVar[str] = "features/basis"
    config: BasisConfig

    def measure(self, probe: Probe) -> Mapping[str, Any]:
        """What `update` needs to know of the task, for each layer."""
        raise NotImplementedError

    def update(self, name: str, measured: Any) -> Memory:
        """The layer's new entries of the memory, without its name."""
        raise NotImplementedError

    def after_task(self, probe: Probe) -> Memory:
        return self.remember(self.measure(probe))

    def remember(self, measurements: Mapping[str, Any]) -> Memory:
        return self.memory | {
            f"{name}/{key}": tensor.clone(memory_format=torch.contiguous_format)
            for name, measured in measurements.items()
            for key, tensor in self.update(name, measured).items()
        }

    @property
    def threshold(self) -> float:
        """ε_t, for the task that is ending."""
        return self.config.epsilon + self.num_tasks * self.config.epsilon_step

    def basis(self, name: str, key: str) -> Tensor:
        return self.memory.get(f"{name}/{key}", Spectrum.empty(input_size(self.layers[name])).basis_IK)

    def vector(self, name: str, key: str) -> Tensor:
        return self.memory.get(f"{name}/{key}", torch.zeros(0, dtype=torch.float64))

    def spectrum(self, name: str, kind: str) -> Spectrum:
        return Spectrum(self.basis(name, f"{kind}/basis"), self.vector(name, f"{kind}/sigma"))

    def operators(self) -> dict[str, Thin]:
        """The P of each layer that has something to protect."""
        strengths = {name: self.vector(name, "strength") for name in self.layers}
        return {
            name: Thin(self.basis(name, self.basis_key)[:, : len(strength_K)], strength_K)
            for name, strength_K in strengths.items()
            if len(strength_K)
        }

    def projectors(self, optimizer: torch.optim.Optimizer) -> list[Projector]:
        operators, project = self.operators(), self.config.project
        if full := [name for name, operator in operators.items() if operator.blocks_everything]:
            logger.warning("Every direction of %s is protected, so this task cannot change it.", ", ".join(full))
        moments: list[Moment] = ["gradient", "update"] if project == "both" else [project]
        cheapest = {name: operator.cheapest() for name, operator in operators.items()}
        return [Projector(self.layers[name].weight, P, moment) for name, P in cheapest.items() for moment in moments]

    def protected_layers(self) -> list[str]:
        return list(self.operators())

    def summary(self) -> dict[str, Any]:
        return {"protected_directions": {name: len(P.strength_K) for name, P in self.operators().items()}}


def stored(kind: str, spectrum: Spectrum) -> Memory:
    """The entries from which `BasisRule.spectrum` reads it back."""
    return {f"{kind}/basis": spectrum.basis_IK, f"{kind}/sigma": spectrum.sigma_K}


def blocked(basis_IK: Tensor) -> Memory:
    """The entries of a basis of features that is protected in full."""
    return {BasisRule.basis_key: basis_IK, "strength": basis_IK.new_ones(basis_IK.shape[1])}
