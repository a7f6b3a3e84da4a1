"""FS-DGPM: flattening sharpness for dynamic gradient projection memory (Deng, Chen, Hao, Wang and Heng, NeurIPS 2021).

docs/methods/replay.md lists the departures.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from annotated_types import Ge
from torch import Tensor

from hf_nullspace.rules.base import Memory
from hf_nullspace.rules.probe import Probe
from hf_nullspace.rules.replay import Batch, ERRes
from hf_nullspace.rules.weighted_basis import BasisConfig, BasisRule, blocked
from hf_nullspace.runtime.distributed import mean, rank
from hf_nullspace.settings import NonNegative
from hf_nullspace.subspace.spectrum import Spectrum, top

_MAX_ASCENT = 2.0


@dataclass(frozen=True)
class FSDGPMConfig(BasisConfig):
    capacity: Annotated[int, Ge(2)] = 1000
    """The number of images that are stored, over all tasks."""
    ascent_rate: NonNegative = 0.001
    """η₁. It decays together with the learning rate."""


class FSDGPM(BasisRule, ERRes):
    """Replay, with the gradient taken after two steps of ascent within the protected space.

    M = top(XᵀX, ε_t, 2) is rebuilt from the reservoir when a task ends.
    """

    Config = FSDGPMConfig
    config: FSDGPMConfig

    def prepare(self, probe: Probe) -> None:
        super().prepare(probe)
        self.before_task(probe.model)
        weights = {name: layer.weight for name, layer in self.layers.items()}
        self._bases = {weights[name]: P.basis_IK.to(weights[name]) for name, P in self.operators().items()}
        self._held = set(self.held_parameters())

    def loss(self, batch: Batch, loss_fn: Callable[[Any], Tensor]) -> Tensor:
        """A stand-in whose value and gradient are the means of those at the two perturbed weights."""
        both, size = self.with_replay(batch), len(batch["labels"])
        halves = [slice(size // 2), slice(size // 2, None)] if size >= 4 else [slice(None)] * 2  # a norm needs two
        start = [parameter.detach().clone() for parameter in self.parameters]
        losses, grads = [], []
        for half in halves:
            self._ascend(self.probe.loss_fn({key: tensor[half] for key, tensor in batch.items()}))
            losses.append(self.probe.loss_fn(both))
            grads.append(torch.autograd.grad(losses[-1], self.parameters))
        with torch.no_grad():
            torch._foreach_copy_(self.parameters, start)
        pairs = zip(self.parameters, *grads, strict=True)
        linear = torch.stack([parameter.flatten() @ mean(a.add_(b)).flatten() for parameter, a, b in pairs]).sum() / 2
        return torch.stack(losses).mean().detach() + (linear - linear.detach())

    def measure(self, probe: Probe) -> Mapping[str, Spectrum]:
        # Each process has a reservoir of its own, and it is the first one's that is kept.
        batches = [self.draw(self.config.samples)] if rank() == 0 else []
        return replace(probe, batches=lambda samples: batches).inputs(self.layers, self.config.samples)

    def update(self, name: str, measured: Spectrum) -> Memory:
        return blocked(top(measured, self.threshold, power=2).basis_IK)

    def after_task(self, probe: Probe) -> Memory:
        return {key: tensor.cpu() for key, tensor in super().after_task(probe).items()}

    def _ascend(self, loss: Tensor) -> None:
        moving = [parameter for parameter in self.parameters if parameter not in self._held]
        grads = torch.autograd.grad(loss, moving)
        with torch.no_grad():
            for parameter, grad in zip(moving, grads, strict=True):
                if (basis_IK := self._bases.get(parameter)) is not None:
                    grad = (grad.flatten(1) @ basis_IK @ basis_IK.mT).view(grad.shape)
                step = grad.clamp_(-_MAX_ASCENT, _MAX_ASCENT)
                parameter.add_(step, alpha=self.config.ascent_rate * self.progress.rate)
