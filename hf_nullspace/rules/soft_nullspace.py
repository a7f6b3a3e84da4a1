"""A soft null-space projector on the inputs of linear layers. docs/methods/soft-nullspace.md describes it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_nullspace.errors import require
from hf_nullspace.rules.base import LayerRule, Memory
from hf_nullspace.rules.layers import LayerChoice
from hf_nullspace.rules.probe import Probe
from hf_nullspace.runtime.distributed import from_main
from hf_nullspace.settings import Count, Positive
from hf_nullspace.subspace.projector import Dense, Moment, Projector


@dataclass(frozen=True)
class SoftNullSpaceConfig(LayerChoice):
    softness: Positive = 100.0
    """Larger values protect old tasks less."""
    samples: Count = 500
    """The number of images whose tokens go into the Gram matrices."""
    project: Moment = "update"


def soft_projector(gram_II: Tensor, past_weight: float, softness: float) -> Tensor:
    """P = (I + n C / (softness · m))⁻¹, with m the median eigenvalue of C. The scale of C cancels.

    A direction with eigenvalue e keeps the share 1 / (1 + n e / (softness · m)) of its update, so none is ever fully
    blocked. With few images or dead units the median is zero, so m is at least a thousandth of the mean.
    """
    values_I, vectors_II = torch.linalg.eigh(gram_II.double())
    values_I = values_I.clamp(min=0)
    typical = torch.maximum(values_I.median(), 1e-3 * values_I.mean()).clamp(min=1e-30)
    return vectors_II / (1 + past_weight * values_I / (softness * typical)) @ vectors_II.mT


class SoftNullSpace(LayerRule):
    """Remembers the sum over tasks of each layer's mean input Gram matrix, each times its task's weight."""

    Config = SoftNullSpaceConfig
    needs_labels = False
    config: SoftNullSpaceConfig
    layers: dict[str, Any]

    def before_task(self, model: nn.Module) -> None:
        super().before_task(model)
        others = [name for name, layer in self.layers.items() if not isinstance(layer, nn.Linear)]
        require(not others, f"soft_nullspace protects linear layers only. Freeze or exclude {', '.join(others[:3])}.")

    def protected_layers(self) -> list[str]:
        return [name for name in self.layers if f"{name}/gram" in self.memory]

    def projectors(self, optimizer: torch.optim.Optimizer) -> list[Projector]:
        names, past = self.protected_layers(), self.place.past_weight
        matrices = [soft_projector(self.memory[f"{name}/gram"], past, self.config.softness) for name in names]
        pairs = zip(names, from_main(matrices), strict=True)
        return [Projector(self.layers[name].weight, Dense(P), self.config.project) for name, P in pairs]

    def after_task(self, probe: Probe) -> Memory:
        memory = dict(self.memory)
        for name, gram in probe.input_grams(self.layers, self.config.samples, rough=True).items():
            # The last row and column stand for a bias, and the corner is the number of tokens.
            mean_II = (self.place.weight * gram[:-1, :-1] / gram[-1, -1]).float()
            memory[f"{name}/gram"] = mean_II + memory.get(f"{name}/gram", 0)
        return memory
