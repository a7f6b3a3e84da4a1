"""Adam-NSCL: training in the null space of the feature covariance (Wang, Li, Sun and Xu, CVPR 2021).

docs/methods/null-space.md lists the departures.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from annotated_types import Ge
from torch import Tensor, nn

from hf_nullspace.rules.base import LayerRule, Memory
from hf_nullspace.rules.layers import LayerChoice
from hf_nullspace.rules.probe import Probe, count_examples
from hf_nullspace.runtime.distributed import total
from hf_nullspace.settings import Count, NonNegative
from hf_nullspace.subspace.projector import Hard, Projector, Thin
from hf_nullspace.subspace.spectrum import Spectrum, accumulate


@dataclass(frozen=True)
class AdamNSCLConfig(LayerChoice):
    a: Annotated[float, Ge(1)] = 10.0
    """Directions whose eigenvalue is at most this many times the smallest stay free."""
    normalize: bool = True
    """Divide the projector by its Frobenius norm, which lowers a wide layer's rate many times."""
    samples: Count | None = None
    """The number of examples on which a task is measured; by default, all."""
    norm_penalty: NonNegative = 100.0
    """The weight of the penalty that holds normalisation layers near their values after earlier tasks."""
    l2: NonNegative = 0.0
    """This times a protected layer's or a norm's parameter is added to its gradient, before Adam sees it."""
    first_rate: NonNegative = 1.0
    """The protected layers' learning rate in the first task, as a multiple of the one that is set."""
    later_rate: NonNegative = 1.0
    norm_rate: NonNegative = 1.0


def null_space(gram: Spectrum, a: float) -> tuple[Thin, float]:
    """U₀U₀ᵀ for the k₀ directions with e_i ≤ a · e_min, and the factor 1 / √k₀ that divides out its Frobenius norm."""
    values_K = gram.sigma_K**2
    count = int((values_K > a * values_K[-1:]).sum())
    return Thin(gram.basis_IK[:, :count], values_K.new_ones(count)), (len(gram.basis_IK) - count) ** -0.5


class AdamNSCL(LayerRule):
    """Remembers each layer's XᵀX over all tasks, and projects the optimiser's finished step.

    Norms keep training, under the penalty Σ_j F_j (θ − θ_j)². Its gradient needs only Σ F_j and Σ F_j θ_j.
    """

    Config = AdamNSCLConfig
    config: AdamNSCLConfig

    def protected_layers(self) -> list[str]:
        return [name for name in self.layers if f"{name}/sigma" in self.memory]

    def held_parameters(self) -> list[nn.Parameter]:
        return [bias for name in self.protected_layers() if isinstance(bias := self.layers[name].bias, nn.Parameter)]

    def rate_factors(self) -> dict[Tensor, float]:
        rate = self.config.later_rate if self.num_tasks else self.config.first_rate
        factors: dict[Tensor, float] = {layer.weight: rate for layer in self.layers.values()}
        return factors | dict.fromkeys(self.norm_parameters.values(), self.config.norm_rate)

    def before_step(self) -> None:
        for key, parameter in self.norm_parameters.items():
            if parameter.grad is not None and f"{key}/fisher" in self.memory:
                fisher, anchor = (self.memory[f"{key}/{part}"].to(parameter) for part in ("fisher", "anchor"))
                parameter.grad.add_(fisher * parameter - anchor, alpha=2 * self.config.norm_penalty)
        for weight in self.rate_factors() if self.config.l2 else ():
            if weight.grad is not None:
                weight.grad.add_(weight, alpha=self.config.l2)

    def projectors(self, optimizer: torch.optim.Optimizer) -> list[Projector]:
        spaces = {name: null_space(self._gram(name), self.config.a) for name in self.protected_layers()}
        return [
            Projector(
                self.layers[name].weight,
                Hard.blocking(operator.basis_IK),
                "update",
                scale=scale if self.config.normalize else 1,
            )
            for name, (operator, scale) in spaces.items()
        ]

    def after_task(self, probe: Probe) -> Memory:
        memory = dict(self.memory)
        for name, features in probe.inputs(self.layers, self.config.samples).items():
            gram = accumulate(self._gram(name), features.rows()) if f"{name}/sigma" in memory else features
            memory |= {f"{name}/basis": gram.basis_IK.contiguous(), f"{name}/sigma": gram.sigma_K.contiguous()}
        for key, fisher in self._fisher(probe).items():
            parts = {f"{key}/fisher": fisher, f"{key}/anchor": fisher * self.norm_parameters[key].detach().cpu()}
            memory |= {name: tensor + memory.get(name, 0) for name, tensor in parts.items()}
        return memory

    def summary(self) -> dict[str, Any]:
        spaces = {name: null_space(self._gram(name), self.config.a)[0] for name in self.protected_layers()}
        return {"protected_directions": {name: len(operator.strength_K) for name, operator in spaces.items()}}

    def _gram(self, name: str) -> Spectrum:
        return Spectrum(self.memory[f"{name}/basis"], self.memory[f"{name}/sigma"])

    def _fisher(self, probe: Probe) -> dict[str, Tensor]:
        """The mean over batches of the squared gradient times the batch size, against the model's own predictions."""
        parameters = self.norm_parameters
        if not parameters:
            return {}
        sums, count = [torch.zeros_like(p, dtype=torch.float32) for p in parameters.values()], 0
        with probe.measuring(training=False), torch.enable_grad():
            for batch in probe.batches(self.config.samples):
                loss = probe.loss_fn({**batch, "labels": probe.predictions(batch)} if probe.logits_fn else batch)
                grads = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
                torch._foreach_addcmul_(sums, grads, grads, value=count_examples(batch))
                count += 1
        return {key: total(part) / total(torch.tensor(count)) for key, part in zip(parameters, sums, strict=True)}
