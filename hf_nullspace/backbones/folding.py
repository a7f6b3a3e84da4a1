"""A fresh LoRA for each task, folded into the frozen weights when the task ends.

The sum of all tasks' changes is kept as one stock LoRA of bounded rank. Its product is added to the base weights, so
predicting costs what the bare backbone costs. Shapes: O outputs, I inputs, R a rank.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from hf_nullspace.backbones.base import Backbone, Tensors, Update
from hf_nullspace.backbones.packed_linear import PackedLinear
from hf_nullspace.backbones.task import Task
from hf_nullspace.errors import require
from hf_nullspace.runtime.distributed import from_main
from hf_nullspace.runtime.precision import exact_products

_A, _B = ".lora_A.weight", ".lora_B.weight"
_COUNT = "updates"


def rank_of(lora: Tensors) -> int:
    return next((len(tensor) for key, tensor in lora.items() if key.endswith(_A)), 0)


def weighted_sum(terms: list[tuple[float, Tensors]], max_rank: int) -> Tensors:
    """The LoRA whose product is nearest to Σ_j c_j B_j A_j, of one rank in all layers."""
    parts = {}
    for key in (key.removesuffix(_A) for key in terms[0][1] if key.endswith(_A)):
        left_OK, inner_KR = torch.linalg.qr(torch.cat([c * lora[key + _B].flatten(1) for c, lora in terms], 1))
        right_IK, outer_KR = torch.linalg.qr(torch.cat([lora[key + _A].flatten(1) for _, lora in terms]).mT)
        u, sigma_K, vh = torch.linalg.svd(inner_KR @ outer_KR.mT, full_matrices=False)
        count = min(int((sigma_K > 1e-5 * sigma_K[0]).sum()), max_rank)
        parts[key] = left_OK @ (u * sigma_K)[:, :count], vh[:count] @ right_IK.mT
    rank, summed = max(1, *(len(A) for _, A in parts.values())), {}
    for key, (B, A) in parts.items():
        like_B, like_A, missing = terms[0][1][key + _B], terms[0][1][key + _A], rank - len(A)
        summed[key + _B] = nn.functional.pad(B, (0, missing)).reshape(len(B), rank, *like_B.shape[2:]).contiguous()
        summed[key + _A] = nn.functional.pad(A, (0, 0, 0, missing)).reshape(rank, *like_A.shape[1:]).contiguous()
    return summed


class Folding:
    """A PEFT model's LoRA, switched on only to train, and the served one. Make it before the weights are cast."""

    def __init__(self, peft_model: nn.Module) -> None:
        self.layers: dict[str, Any] = {n: m for n, m in peft_model.named_modules() if isinstance(m, LoraLayer)}
        require(all(layer.lora_A for layer in self.layers.values()), "A LoRA on an embedding cannot be folded.")
        # Each fold starts from these: a small change would be lost in weights that were rounded to 16 bits.
        self._originals = {name: layer.base_layer.weight.data for name, layer in self.layers.items()}
        self.served = {
            key: torch.zeros_like(t[:1] if key.endswith(_A) else t[:, :1]) for key, t in self.fresh().items()
        }
        self._folded = self.served

    def switch(self, on: bool) -> None:
        for layer in self.layers.values():
            layer.enable_adapters(on)

    def fresh(self) -> Tensors:
        """The task's own LoRA, with its scale in B."""
        lora = {}
        for name, layer in self.layers.items():
            lora[name + _A] = layer.lora_A.default.weight.detach().to("cpu", copy=True)
            lora[name + _B] = layer.lora_B.default.weight.detach().cpu() * layer.scaling["default"]
        return lora

    @torch.no_grad()
    def restart(self, generator: torch.Generator) -> None:
        for layer in self.layers.values():
            A = layer.lora_A.default.weight
            A.copy_((2 * torch.rand(A.shape, generator=generator) - 1) / A[0].numel() ** 0.5)
            layer.lora_B.default.weight.zero_()

    def serve(self, lora: Tensors) -> None:
        self.served = lora
        self.fold(lora)

    def fold(self, lora: Tensors) -> None:
        if lora.keys() == self._folded.keys() and all(torch.equal(lora[k], self._folded[k]) for k in lora):
            return
        for name, layer in self.layers.items():
            weight = layer.base_layer.weight
            changed = self._originals[name].to(weight.device) + self.change(name, lora).view(weight.shape)
            weight.data = torch.empty_like(weight).copy_(changed)
            if isinstance(layer.base_layer, PackedLinear):
                layer.base_layer.unpack()
        self._folded = lora

    def change(self, name: str, lora: Tensors) -> Tensor:
        device = self.layers[name].base_layer.weight.device
        with exact_products(device):
            return lora[name + _B].to(device).flatten(1) @ lora[name + _A].to(device).flatten(1)

    def shapes(self, rank: int) -> Tensors:
        """Tensors with the shapes of a served LoRA of this rank."""
        return {
            key: t[:1].expand(rank, *t.shape[1:]) if key.endswith(_A) else t[:, :1].expand(-1, rank, *t.shape[2:])
            for key, t in self.served.items()
        }


class FoldedUpdate(Update):
    """A working copy takes each task's whole change, and the served weights trail it.

    After the t-th update they move towards it by the share max(`adapter_average`, 1 / t).
    """

    def __init__(self, backbone: Backbone, folding: Folding, task: Task, memory: Tensors) -> None:
        super().__init__(backbone)
        self.folding, self.task, self.memory, self._old_memory = folding, task, memory, memory
        self._served, self.follows_others = folding.served, _COUNT in memory
        self._working = {key: tensor for key, tensor in memory.items() if key != _COUNT} or folding.served

    @contextmanager
    def training(self) -> Iterator[None]:
        self.folding.fold(self._working)
        self.folding.restart(self.task.generator())
        self.folding.switch(True)
        try:
            yield
        finally:
            self.folding.switch(False)
        self._change = self.folding.fresh()
        self.keep(1.0)

    def keep(self, share: float) -> None:
        served, self.memory = self._served, self._old_memory
        if share:
            settings, count = self.backbone.blueprint.model, int(self.memory.get(_COUNT, 0)) + 1
            step, rank = share * max(settings.adapter_average, 1 / count), settings.adapter_max_rank or 1
            served = weighted_sum([(1 - step, served), (step, self._working), (step, self._change)], rank)
            trails = settings.adapter_average < 1
            working = weighted_sum([(1, self._working), (share, self._change)], rank) if trails else {}
            served, self.memory = from_main((served, working | {_COUNT: torch.tensor(count)}))
        self.folding.serve(served)
