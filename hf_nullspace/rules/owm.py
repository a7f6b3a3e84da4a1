"""OWM: orthogonal weights modification (Zeng, Chen, Cui and Yu, Nature Machine Intelligence 2019).

docs/methods/null-space.md lists the departures.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_nullspace.errors import require
from hf_nullspace.rules.base import LayerRule, Memory
from hf_nullspace.rules.layers import LayerChoice, input_rows, input_size
from hf_nullspace.rules.probe import Probe
from hf_nullspace.runtime.distributed import mean
from hf_nullspace.settings import Positive
from hf_nullspace.subspace.projector import Dense, Moment, Projector
from hf_nullspace.subspace.spectrum import in_float64


@dataclass(frozen=True)
class OWMConfig(LayerChoice):
    """β falls from 1 to these values over a task's budget of steps."""

    conv_beta: Positive = 1e-5
    first_linear_beta: Positive = 1e-4
    linear_beta: Positive = 1e-2
    project: Moment = "update"


def narrowed(projector_II: Tensor, rows_NI: Tensor, beta: float) -> Tensor:
    """P − P Zᵀ (βI + Z P Zᵀ)⁻¹ Z P = (P⁻¹ + ZᵀZ / β)⁻¹: the paper's rule, for all rows of Z at once."""
    if len(rows_NI) > len(projector_II):
        rows_NI = torch.linalg.qr(rows_NI, "r").R  # the same ZᵀZ
    moved_NI = rows_NI @ projector_II
    inner_NN = moved_NI @ rows_NI.mT + beta * torch.eye(len(rows_NI)).to(rows_NI)
    return torch.addmm(projector_II, moved_NI.mT, torch.linalg.solve(inner_NN, moved_NI), alpha=-1)


class OWM(LayerRule):
    """P starts at I and narrows at every step, from the first task on, by the layer's mean input in that step.

    A convolution's mean input is a map, each of whose patches counts. P is kept in float64: against a β of 1e-5,
    float32 would soon leave it with negative eigenvalues.
    """

    Config = OWMConfig
    config: OWMConfig
    changes_projectors = True

    def __init__(self, config: OWMConfig) -> None:
        super().__init__(config)
        self._hooks: list[Any] = []

    def before_task(self, model: nn.Module) -> None:
        super().before_task(model)
        self._sums: dict[str, tuple[Tensor, int]] = {}
        self._hooks = [layer.register_forward_pre_hook(partial(self._add, name)) for name, layer in self.layers.items()]

    def release(self) -> None:
        super().release()
        for hook in self._hooks:
            hook.remove()

    def protected_layers(self) -> list[str]:
        return [name for name in self.layers if f"{name}/projector" in self.memory]

    def before_step(self) -> None:
        require(self._sums, "owm saw no input in this step. It watches through hooks, which a compiled model skips.")
        first_linear = next((name for name, layer in self.layers.items() if isinstance(layer, nn.Linear)), None)
        for name, (inputs, count) in self._sums.items():
            layer, config = self.layers[name], self.config
            linear_beta = config.first_linear_beta if name == first_linear else config.linear_beta
            beta = (linear_beta if isinstance(layer, nn.Linear) else config.conv_beta) ** self.progress.share
            rows_NI = in_float64(input_rows(layer, mean(inputs) / mean(inputs.new_tensor(count))))
            old_II = self.memory.get(f"{name}/projector")
            old_II = torch.eye(input_size(layer)) if old_II is None else old_II
            if rows_NI.isfinite().all():  # or else fp16 overflowed, and the step is skipped
                self.memory[f"{name}/projector"] = narrowed(old_II.to(rows_NI), rows_NI, beta)
        self._sums = {}

    def projectors(self, optimizer: torch.optim.Optimizer) -> list[Projector]:
        operators = {name: Dense(self.memory[f"{name}/projector"]) for name in self.protected_layers()}
        return [Projector(self.layers[name].weight, P, self.config.project) for name, P in operators.items()]

    def after_task(self, probe: Probe) -> Memory:
        return {key: tensor.cpu() for key, tensor in self.memory.items()}

    def _add(self, name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if torch.is_grad_enabled():
            examples = inputs[0].detach()
            examples = input_rows(layer, examples) if isinstance(layer, nn.Linear) else examples
            so_far, count = self._sums.get(name, (0, 0))
            self._sums[name] = (so_far + examples.sum(0, keepdim=True, dtype=torch.float32), count + len(examples))
