"""DMNSP: dynamic multi-layer null space projection (Kang, Wang, Wu, Feng, Li, Gao and Li, ICCV 2025).

It protects the bottleneck adapters of a vision tower, whose layers all have one width d (I below).
docs/methods/dmnsp.md lists the departures from the authors' code.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Annotated, Any, Literal

import torch
from annotated_types import Gt, Lt
from torch import Tensor, nn

from hf_nullspace.backbones.bottleneck import AdaptedMLP
from hf_nullspace.errors import require
from hf_nullspace.rules.base import Memory, Rule
from hf_nullspace.rules.layers import in_text_tower, named_modules, require_same_layers
from hf_nullspace.rules.probe import InputRecorder, Probe
from hf_nullspace.runtime.distributed import from_main
from hf_nullspace.settings import Count, Positive, Share
from hf_nullspace.subspace.projector import Dense, Moment, Operator, Projector, Thin
from hf_nullspace.subspace.spectrum import Spectrum

# Adam ignores a constant factor, except against its ε. The published factor, about ζ^L, overflows its moments.
_MAX_GAIN = 1e6
_COEFFICIENTS = "log_coefficients"


@dataclass(frozen=True)
class DMNSPConfig:
    p: Annotated[float, Gt(0), Lt(1)] = 0.01
    """The share of the d directions that are principal for a task."""
    q: Share = 0.01
    """The share of the cosines that is averaged into a similarity."""
    zeta: Positive = 30.0
    """The range of the coefficients."""
    scope: Literal["single", "multi", "dynamic"] = "dynamic"
    """A layer's own projector, those of all layers, or all with a coefficient per layer."""
    samples: Count = 128
    """The number of images from which a task's principal directions are taken."""
    project: Moment = "gradient"
    freeze_after: Count | None = None
    """Hold the protected weights after this many tasks. An overflow does that in the authors' code, after about 5."""


class DMNSP(Rule):
    """Remembers U_k,t, the principal directions of the outputs of layer k's adapter on task t. With T old tasks,

        Q_k = (1/T) Σ_t (I − U_k,t U_k,tᵀ)      M = Q_1 Q_2 ⋯ Q_L

    and in layer j, grad(down) ← c_j · grad(down) · M and grad(up) ← c_j · Mᵀ · grad(up). Biases and the text tower
    are free. A layer's experts share its statistics, which are those of their mixed output, and its router is free.
    """

    Config = DMNSPConfig
    config: DMNSPConfig

    def __init__(self, config: DMNSPConfig) -> None:
        super().__init__(config)
        self._first_step: InputRecorder | None = None
        self._last_coefficients: list[float] | None = None

    def before_task(self, model: nn.Module) -> None:
        self.down: dict[str, Any] = {}
        self.up: dict[str, Any] = {}
        for name, module in named_modules(model):
            if isinstance(module, AdaptedMLP) and not in_text_tower(name):
                for adapter in module.active_adapters:
                    if adapter in module.nullspace_up:
                        self.down[name], self.up[name] = module.nullspace_down[adapter], module.nullspace_up[adapter]
        require(self.up, "dmnsp protects the vision adapters of NullSpaceAdapterConfig, and this model has none.")
        require_same_layers((key.partition("/")[0] for key in self.memory.keys() - {_COEFFICIENTS}), self.up)

        self.release()
        if self.config.scope == "dynamic" and self.num_tasks and _COEFFICIENTS not in self.memory:
            self._first_step = InputRecorder(self.up, only_with_grad=True)

    def release(self) -> None:
        if self._first_step:
            self._first_step.close()
        self._first_step = None

    def operators(self) -> dict[str, Operator]:
        """Each layer's M. Beyond the scope `single` all layers share one, which is formed once."""
        own: dict[str, Thin] = {}
        for name in self.up:
            bases_IK = torch.cat(self.principal_directions(name), dim=1).double()
            own[name] = Thin(bases_IK, bases_IK.new_full(bases_IK.shape[1:], 1 / self.num_tasks))
        if self.config.scope == "single":
            return {name: Q.cheapest() for name, Q in own.items()}
        identity_II = torch.eye(len(bases_IK), dtype=torch.float64)
        return dict.fromkeys(own, Dense(reduce(lambda product, Q: Q(product), own.values(), identity_II)))

    def principal_directions(self, name: str) -> list[Tensor]:
        """A layer's U_k,t, for each old task."""
        return [self.memory[f"{name}/{task}"] for task in range(self.num_tasks)]

    def projectors(self, optimizer: torch.optim.Optimizer) -> list[Projector]:
        if not self.num_tasks:
            return []
        projectors = []
        moment = self.config.project
        for (name, operator), scale in zip(self.operators().items(), self._scales(optimizer), strict=True):
            projectors.append(Projector(self.down[name].weight, operator, moment, "input", scale))
            projectors.append(Projector(self.up[name].weight, operator, moment, "output", scale))
        return projectors

    def held_parameters(self) -> list[nn.Parameter]:
        frozen = self.num_tasks >= (self.config.freeze_after or math.inf)
        return [layer.weight for layer in (*self.down.values(), *self.up.values())] if frozen else []

    def after_task(self, probe: Probe) -> Memory:
        memory = dict(self.memory)
        coefficients = memory.pop(_COEFFICIENTS, None)
        self._last_coefficients = None if coefficients is None else coefficients.tolist()
        for name, gram in probe.input_grams(self.up, self.config.samples).items():
            count = max(1, round(self.config.p * self.up[name].out_features))
            memory[f"{name}/{self.num_tasks}"] = output_directions(self.up[name], gram, count).float().contiguous()
        return memory

    def summary(self) -> dict[str, Any]:
        sizes = {name: sum(U.shape[1] for U in self.principal_directions(name)) for name in self.up}
        return {"protected_directions": sizes, _COEFFICIENTS: self._last_coefficients}

    def _scales(self, optimizer: torch.optim.Optimizer) -> list[float]:
        """c_j / g, with g the geometric mean of the c_j; times min(g, 1e6) where the optimiser divides it out again."""
        if self.config.scope != "dynamic":
            return [1.0] * len(self.up)
        if self._first_step:
            leading = [output_directions(self.up[name], gram, 1) for name, gram in self._first_step.grams().items()]
            self.release()
            leading_IL = torch.cat([u if u.numel() else u.new_zeros(len(u), 1) for u in leading], dim=1)
            bases = [self.principal_directions(name) for name in self.up]
            # In the memory until the task ends, so that a checkpoint taken within it has them.
            self.memory[_COEFFICIENTS] = from_main(log_coefficients(leading_IL, bases, self.config.q, self.config.zeta))
        log_c_L = self.memory[_COEFFICIENTS]
        log_mean = float(log_c_L.mean())
        adam_like = self.config.project == "gradient" and "betas" in optimizer.defaults
        return (log_c_L - log_mean + (min(log_mean, math.log(_MAX_GAIN)) if adam_like else 0)).exp().tolist()


def output_directions(layer: nn.Linear, input_gram: Tensor, count: int) -> Tensor:
    """The top eigenvectors of ZᵀZ for the layer's outputs Z, at most as many as its rank.

    Z = [X, 1] [W, b]ᵀ, so they follow from the small Gram matrix of [X, 1], and no d × d matrix is decomposed. Each
    has its largest entry positive, because a cosine with it depends on its sign.
    """
    bias_O = layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias
    affine_OI = torch.cat([getattr(layer, "matrix", layer.weight), bias_O[:, None]], dim=1).detach().cpu().double()
    basis_OK = Spectrum.of_rows(Spectrum.of_gram(input_gram).rows() @ affine_OI.mT).basis_IK[:, :count]
    return basis_OK * basis_OK.take_along_dim(basis_OK.abs().argmax(0, keepdim=True), 0).sign()


def log_coefficients(leading_IL: Tensor, bases: list[list[Tensor]], q: float, zeta: float) -> Tensor:
    """log c_j = Σ_k (log ζ − s_jk).

    s_jk is the mean of the largest share q of the cosines between u_j and layer k's null-space vectors, over all old
    tasks. Those vectors are not unique; here they are the Householder completion of U_k,t, applied without forming it.

    Args:
        leading_IL: Column j is u_j, the top direction of layer j's outputs on the new task's first batch.
        bases: `bases[k][t]` is U_k,t.
    """
    log_c_L = leading_IL.new_full(leading_IL.shape[1:], len(bases) * math.log(zeta))
    for layer_bases in bases:
        cosines = [torch.ormqr(*torch.geqrf(U.double()), leading_IL, transpose=True)[U.shape[1] :] for U in layer_bases]
        if len(cosines_NL := torch.cat(cosines)):
            log_c_L -= cosines_NL.topk(max(1, round(q * len(cosines_NL))), dim=0).values.mean(0)
    return log_c_L
