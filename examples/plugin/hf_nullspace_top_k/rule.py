"""Blocks each layer's k strongest input directions of every earlier task: ΔW ← ΔW (I − S Sᵀ)."""

from dataclasses import dataclass

import torch

from hf_nullspace.rules.base import LayerRule, Memory
from hf_nullspace.rules.layers import LayerChoice
from hf_nullspace.rules.probe import Probe
from hf_nullspace.settings import Count
from hf_nullspace.subspace.projector import Projector, Thin


@dataclass(frozen=True)
class TopKConfig(LayerChoice):
    k: Count = 2
    samples: Count = 128


class TopK(LayerRule):
    Config = TopKConfig

    def after_task(self, probe: Probe) -> Memory:
        memory = {}
        for name, spectrum in probe.inputs(self.layers, self.config.samples).items():
            new_IK = spectrum.basis_IK[:, : self.config.k]
            old_IK = self.memory.get(f"{name}/basis", new_IK[:, :0])
            memory[f"{name}/basis"] = torch.linalg.qr(torch.cat([old_IK, new_IK], 1)).Q.contiguous()
        return memory

    def protected_layers(self) -> list[str]:
        return [name for name in self.layers if f"{name}/basis" in self.memory]

    def projectors(self, optimizer: torch.optim.Optimizer) -> list[Projector]:
        bases = {self.layers[name].weight: self.memory[f"{name}/basis"] for name in self.protected_layers()}
        return [Projector(weight, Thin(S, S.new_ones(S.shape[1])), "update") for weight, S in bases.items()]
