"""A soft null-space projector on both sides of a LoRA. docs/methods/nullspace-lora.md describes it.

With C the mean of x xᵀ over a layer's inputs and G that of g gᵀ over the gradients at its outputs,

    P = (I + n C / (a · mean C))⁻¹        Q = (I + n G / (b · mean G))⁻¹        ΔW = Q B A P

where n is the weight of the past, and `mean` the mean eigenvalue. Shapes: I inputs, K kept directions, M sketched rows.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_nullspace.errors import require
from hf_nullspace.rules.base import LayerRule, Memory
from hf_nullspace.rules.layers import LayerChoice, input_rows, named_modules, require_same_layers
from hf_nullspace.rules.lora_factors import active_factors, start_lora
from hf_nullspace.rules.probe import Probe
from hf_nullspace.runtime.distributed import rank, total
from hf_nullspace.settings import Count, Positive
from hf_nullspace.subspace.projector import Moment, Projector, Side, Thin

_SKETCH_ROWS, _SAMPLES_PER_CLASS = 1024, 8
# The weight n of the past, for each unit of a task's own weight.
_WEIGHT = 0.1


@dataclass(frozen=True)
class NullSpaceLoRAConfig(LayerChoice):
    """These defaults are for language models in a loop of the user's. A classifier takes others from the registry."""

    protect_text: bool = True
    full_rate: bool = True
    """Rescale P and Q so that the weakest directions, at least half of all, learn at the rate that was set."""
    input_softness: Positive | None = 1e-4
    """a. Larger values protect old tasks less, and null leaves this side free."""
    output_softness: Positive | None = None
    """b, likewise."""
    directions: Count = 256
    """How many directions of C and of G are kept, with one number for the rest."""
    samples: Count = 64
    """The number of examples on which a task is measured. A classifier takes at most 8 for each class."""


class Moments(NamedTuple):
    """A Gram matrix as U diag(e) Uᵀ + r (I − U Uᵀ), where r spreads what its trace has beyond Σ e."""

    basis_IK: Tensor
    values_K: Tensor
    trace: Tensor

    @property
    def rest(self) -> Tensor:
        return (self.trace - self.values_K.sum()).clamp(min=0) / max(len(self.basis_IK) - len(self.values_K), 1)

    def operator(self, weight: float, softness: float) -> tuple[Thin, float]:
        """(I + weight · C / (softness · mean C))⁻¹, as an operator and a factor."""
        gain = weight * len(self.basis_IK) / (softness * self.trace.clamp(min=1e-30))
        outside = 1 + gain * self.rest
        return Thin(self.basis_IK, 1 - outside / (1 + gain * self.values_K)), float(1 / outside)

    @classmethod
    def summed(cls, old: Moments | None, rows_MI: Tensor, count: int) -> Moments:
        """Of `old` plus the Gram matrix of these rows, with its `count` leading directions."""
        trace, floor = rows_MI.square().sum(), old.rest if old else 0
        if old:
            rows_MI = torch.cat([rows_MI, (old.basis_IK * (old.values_K - floor).clamp(min=0).sqrt()).mT])
        span_IK = torch.randn(rows_MI.shape[1], count + 16, generator=torch.Generator().manual_seed(0))
        for _ in range(2):
            span_IK = torch.linalg.qr(rows_MI.mT @ (rows_MI @ span_IK)).Q
        values_K, vectors_KK = torch.linalg.eigh((rows_MI @ span_IK).mT @ (rows_MI @ span_IK))
        basis_IK = (span_IK @ vectors_KK[:, -count:]).contiguous()
        return cls(basis_IK, values_K[-count:].clamp(min=0) + floor, trace + (old.trace if old else 0))


class _Sketch:
    """Rows added into a few at random, with random signs. The sum's Gram matrix is theirs on average."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator, self.count = generator, 0
        self.rows_MI: Any = None

    def add(self, rows_NI: Tensor) -> None:
        if self.rows_MI is None:
            self.rows_MI = torch.zeros(_SKETCH_ROWS, rows_NI.shape[1], device=rows_NI.device)
        places_N = (self.count + torch.randperm(len(rows_NI), generator=self.generator)) % _SKETCH_ROWS
        signs_N1 = 2.0 * torch.randint(2, (len(rows_NI), 1), generator=self.generator) - 1
        places_N, signs_N1 = (draws.to(rows_NI.device, non_blocking=True) for draws in (places_N, signs_N1))
        self.rows_MI.index_add_(0, places_N, rows_NI.detach() * signs_N1)
        self.count += len(rows_NI)


class NullSpaceLoRA(LayerRule):
    """It protects each LoRA as one product, and any other trainable layer on its own."""

    Config = NullSpaceLoRAConfig
    config: NullSpaceLoRAConfig
    needs_labels = False

    def before_task(self, model: nn.Module) -> None:
        modules = dict(named_modules(model))
        require_same_layers((key.partition("/")[0] for key in self.memory), modules)
        self.loras = {n: (m, *pair) for n, m in self.config.chosen(model) if (pair := active_factors(m))}
        self.layers, self.norm_parameters = {}, {}
        if not self.loras or any(B.weight.requires_grad for _, _, B in self.loras.values()):
            super().before_task(model)
        # For each protected map: the module to watch, and the layers that read its inputs and write its outputs.
        self.maps: dict[str, Any] = self.loras | {n: (m, m, m) for n, m in self.layers.items() if ".lora_" not in n}

    def protected_layers(self) -> list[str]:
        return [name for name in self.maps if self._moments(name, "input") or self._moments(name, "output")]

    def held_parameters(self) -> list[nn.Parameter]:
        held = [*(self.maps[name][2].bias for name in self.protected_layers()), *self.norm_parameters.values()]
        return [parameter for parameter in held if parameter is not None] if self.num_tasks else []

    def projectors(self, optimizer: torch.optim.Optimizer) -> list[Projector]:
        projectors = []
        moments: tuple[Moment, ...] = ("gradient", "update")
        for name, (_, reader, writer) in self.maps.items():
            for side, layer in self._sides(reader, writer):
                if remembered := self._moments(name, side):
                    P, scale = remembered.operator(_WEIGHT * self.place.past_weight, self._softness[side])
                    scale = 1.0 if self.config.full_rate else scale
                    projectors += [Projector(layer.weight, P, moment, side, scale) for moment in moments]
                    if side == "input" and name in self.loras:
                        projectors += start_lora(reader.weight, writer.weight, P, scale, self.memory, f"{name}/start")
        return projectors

    def after_task(self, probe: Probe) -> Memory:
        memory = {key: tensor for key, tensor in self.memory.items() if not key.endswith("/start")}
        for (name, side), sketch in self._measure(probe).items():
            if not total(torch.tensor(sketch.count)):  # such as the vision tower of a model that was given only text
                continue
            rows_MI = total(sketch.rows_MI) * (self.place.weight / total(torch.tensor(sketch.count))).sqrt()
            require(rows_MI.isfinite().all(), f"Found NaN or infinity in {name}. Lower the learning rate.")
            count = min(self.config.directions, max(rows_MI.shape[1] // (2 if self.config.full_rate else 1), 1))
            summed = Moments.summed(self._moments(name, side), rows_MI, count)
            memory |= {f"{name}/{side}/{field}": tensor for field, tensor in summed._asdict().items()}
        return memory

    @property
    def _softness(self) -> dict[Side, float]:
        both: dict[Side, float | None] = {"input": self.config.input_softness, "output": self.config.output_softness}
        return {side: softness for side, softness in both.items() if softness}

    def _sides(self, reader: Any, writer: Any) -> list[tuple[Side, Any]]:
        return [(side, reader if side == "input" else writer) for side in self._softness]

    def _moments(self, name: str, side: Side) -> Moments | None:
        keys = [f"{name}/{side}/{field}" for field in Moments._fields]
        return Moments(*(self.memory[key] for key in keys)) if keys[0] in self.memory else None

    def _measure(self, probe: Probe) -> dict[tuple[str, Side], _Sketch]:
        generator = torch.Generator().manual_seed(self.num_tasks * 1000 + rank())
        sketches = {(name, side): _Sketch(generator) for name in self.maps for side in self._softness}
        outputs: dict[str, Tensor] = {}
        samples = self.config.samples
        if self.given_place:  # each takes a backward pass, which must not outweigh the rest of a small task
            samples = min(samples, int(_SAMPLES_PER_CLASS * self.place.weight))

        def watch(name: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            if "input" in self._softness:
                sketches[name, "input"].add(input_rows(self.maps[name][1], inputs[0]))
            if "output" in self._softness:
                outputs[name] = output.requires_grad_()

        with ExitStack() as stack, probe.measuring(training=False), torch.set_grad_enabled("output" in self._softness):
            for name, (module, _, _) in self.maps.items():
                stack.enter_context(module.register_forward_hook(partial(watch, name)))
            for batch in probe.batches(samples) if sketches else ():
                loss = probe.loss_fn(batch)
                grads = torch.autograd.grad(loss, list(outputs.values()), materialize_grads=True) if outputs else ()
                for name, grad in zip(outputs, grads, strict=True):
                    grad = grad if isinstance(self.maps[name][2], nn.Linear) else grad.movedim(1, -1)
                    sketches[name, "output"].add(grad.flatten(0, -2))
        return sketches
