"""GPCNS: gradient projection in the common null space (Yang, Dong, Zhang, Qi and Zhou, ACM MM 2024).

It needs only each task's final gradient, so it serves any linear or convolution layer. docs/methods.md lists the
departures from the paper and its code.
"""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_nullspace.errors import require
from hf_nullspace.methods.base import LayerMethod, Memory
from hf_nullspace.methods.layers import LayerChoice
from hf_nullspace.methods.probe import Probe
from hf_nullspace.subspace.projector import Moment, Projector, Thin
from hf_nullspace.subspace.spectrum import Spectrum, accumulate, importance, top

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GPCNSConfig(LayerChoice):
    epsilon: float = 0.97
    """The share of the nuclear norm that each cut keeps, when the first task ends."""
    epsilon_step: float = 0.0
    """Added to `epsilon` with each further task."""
    alpha: float = 5.0
    """Larger values protect weak directions more."""
    samples: int = 128
    """The number of examples behind a task's final gradient. It bounds that gradient's rank."""
    project: Moment = "update"
    """Under plain SGD the two moments are the same, and are the paper's method."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.epsilon <= 1, f"epsilon={self.epsilon} is outside (0, 1]; for 97% write 0.97.")
        require(self.epsilon_step >= 0, f"epsilon_step={self.epsilon_step} must not be negative.")
        require(self.alpha >= 0, f"alpha={self.alpha} must not be negative.")
        require(self.samples >= 1, f"samples={self.samples} must be at least 1.")


class GPCNS(LayerMethod):
    """Each layer remembers two Gram matrices, K_G and K_H. When task t ends, with G_t its projected final gradient:

        K_G += G_tᵀ G_t      V_t = top(K_G, ε_t, 1)      K_H += V_t V_tᵀ      (S, σ) = top(K_H, ε_t, 1)

    Later changes are multiplied by P = I − S diag(λ) Sᵀ, with λ = importance(σ, α). After the first task, S = V_1
    and λ = 1. σ² roughly counts the V_t that contain a direction, so older directions are protected more.
    """

    Config = GPCNSConfig
    config: GPCNSConfig

    def operators(self) -> dict[str, Thin]:
        """The P of each layer that has something to protect. S is the leading columns of K_H's basis."""
        strengths = {name: self.memory.get(f"{name}/strength", torch.zeros(0)) for name in self.layers}
        return {
            name: Thin(self._spectrum(name, "bases").basis_IK[:, : len(strength_K)], strength_K)
            for name, strength_K in strengths.items()
            if len(strength_K)
        }

    def projectors(self, optimizer: torch.optim.Optimizer) -> list[Projector]:
        operators = self.operators()
        if full := [name for name, operator in operators.items() if operator.blocks_everything]:
            logger.warning("Every direction of %s is protected, so this task cannot change it.", ", ".join(full))
        return [Projector(self.layers[name].weight, P.cheapest(), self.config.project) for name, P in operators.items()]

    def protected_layers(self) -> list[str]:
        return list(self.operators())

    def after_task(self, probe: Probe) -> Memory:
        return self.remember(probe.gradients(self.layers, self.config.samples))

    def remember(self, grads: dict[str, Tensor]) -> Memory:
        """The memory after a task whose raw final gradients are `grads`."""
        threshold = self.config.epsilon + self.num_tasks * self.config.epsilon_step
        operators = self.operators()
        memory = dict(self.memory)
        for name, grad_OI in grads.items():
            projected_OI = operators[name](grad_OI) if name in operators else grad_OI
            gradients = accumulate(self._spectrum(name, "gradients"), projected_OI)
            common_IK = top(gradients, threshold, power=1).basis_IK
            if name in operators:
                bases = accumulate(self._spectrum(name, "bases"), common_IK.mT)
                strength_K = importance(top(bases, threshold, power=1).sigma_K, self.config.alpha)
            else:
                strength_K = common_IK.new_ones(common_IK.shape[1])
                bases = Spectrum(common_IK, strength_K)
            tensors = {
                "gradients/basis": gradients.basis_IK,
                "gradients/sigma": gradients.sigma_K,
                "bases/basis": bases.basis_IK,
                "bases/sigma": bases.sigma_K,
                "strength": strength_K,
            }
            for key, tensor in tensors.items():
                memory[f"{name}/{key}"] = tensor.clone(memory_format=torch.contiguous_format)
        return memory

    def summary(self) -> dict[str, Any]:
        return {"protected_directions": {name: len(P.strength_K) for name, P in self.operators().items()}}

    def _spectrum(self, name: str, kind: str) -> Spectrum:
        if f"{name}/strength" not in self.memory:
            return Spectrum.empty(self.layers[name].weight[0].numel())
        return Spectrum(self.memory[f"{name}/{kind}/basis"], self.memory[f"{name}/{kind}/sigma"])
