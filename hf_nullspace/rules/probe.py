"""Measuring a model on a task's data. Every statistic is a sum, over batches and then over processes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.utils import find_batch_size
from torch import Tensor, nn

from hf_nullspace.errors import require
from hf_nullspace.rules.layers import Layer, input_rows, input_size
from hf_nullspace.rules.padding import real_tokens
from hf_nullspace.rules.views import is_transposed
from hf_nullspace.runtime.distributed import gathered, total
from hf_nullspace.runtime.precision import exact_products, in_float32
from hf_nullspace.subspace.spectrum import RowSum, Spectrum

_NOT_FINITE = "Found NaN or infinity in the {} of {}. Lower the learning rate."


def count_examples(batch: Any) -> int:
    """The length of a batch's labels or else of its first tensor; 1 for a batch that has neither."""
    try:
        return find_batch_size(batch["labels"] if isinstance(batch, Mapping) and "labels" in batch else batch)
    except TypeError, ValueError, IndexError:
        return 1


class InputRecorder:
    """Sums the Gram matrix of [x, 1] over the inputs x of linear layers, one row per token, until it is closed.

    The constant stands for the bias: the layer's outputs are [x, 1] [W, b]ᵀ. `rough` is that of `RowSum`.
    """

    def __init__(self, layers: Mapping[str, nn.Linear], rough: bool = False, only_with_grad: bool = False) -> None:
        self._only_with_grad = only_with_grad
        self._sums = {name: RowSum(layer.in_features + 1, rough) for name, layer in layers.items()}
        self._hooks = [layer.register_forward_pre_hook(partial(self._add, name)) for name, layer in layers.items()]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def grams(self) -> dict[str, Tensor]:
        grams = _summed({name: part.gram() for name, part in self._sums.items()}, "inputs")
        unseen = [name for name, gram in grams.items() if gram[-1, -1] == 0]
        require(
            not unseen,
            f"No input of {', '.join(unseen[:1])} was seen. If the model is compiled, run the first step of each "
            'task under `torch.compiler.set_stance("force_eager")`: a compiled graph skips hooks added after it.',
        )
        return grams

    def _add(self, name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if torch.is_grad_enabled() or not self._only_with_grad:
            with exact_products(inputs[0].device):
                self._sums[name].add(nn.functional.pad(real_tokens(inputs[0].detach()), (0, 1), value=1.0))


@contextmanager
def watching_inputs(layers: Mapping[str, Layer], observe: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Hand each layer's name and input to `observe`."""

    def hook(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        require(inputs[0].isfinite().all(), _NOT_FINITE.format("inputs", name))
        observe(name, inputs[0])

    with ExitStack() as stack, torch.compiler.set_stance("force_eager"):
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_pre_hook(partial(hook, name)))
        yield


@dataclass(frozen=True)
class Probe:
    """A rule's view of the task that has just ended. Its measurements change neither weights nor buffers."""

    model: nn.Module
    batches: Callable[[int | None], Iterable[Any]]
    """Given a number of examples, or None for all, this process's batches of a random sample of that size."""
    loss_fn: Callable[[Any], Tensor]
    """The mean loss of a batch."""
    logits_fn: Callable[[Any], Tensor] | None = None
    """A batch's logits, if the model is known to be a classifier whose batches have `labels`."""

    def inputs(self, layers: Mapping[str, Layer], samples: int | None) -> dict[str, Spectrum]:
        """Each layer's XᵀX, over the rows of `input_rows`, in evaluation mode."""
        sums = {name: RowSum(input_size(layer)) for name, layer in layers.items()}
        for batch in self.batches(samples):
            self.watch(layers, batch, lambda name, inputs: add_inputs(sums[name], layers[name], inputs))
        return {name: summed_spectrum(part) for name, part in sums.items()}

    def watch(self, layers: Mapping[str, Layer], batch: Any, observe: Callable[[str, Tensor], None]) -> None:
        """Run a batch in evaluation mode, under `watching_inputs`."""
        with watching_inputs(layers, observe), self.measuring(training=False), torch.no_grad():
            self.loss_fn(batch)

    def predictions(self, batch: Any) -> Tensor:
        assert self.logits_fn
        with self.measuring(training=False), torch.no_grad():
            return self.logits_fn(batch).argmax(-1)

    def input_grams(self, layers: Mapping[str, nn.Linear], samples: int, rough: bool = False) -> dict[str, Tensor]:
        """Each layer's Gram matrix of `InputRecorder`, in evaluation mode."""
        with closing(InputRecorder(layers, rough)) as recorder, self.measuring(training=False), torch.no_grad():
            for batch in self.batches(samples):
                self.loss_fn(batch)
        return recorder.grams()

    def gradients(self, layers: Mapping[str, Layer], samples: int, training: bool = True) -> dict[str, Tensor]:
        """Each weight's gradient of the mean loss, as `grad_OI` in float64.

        The pass runs in float32: rounding to 16 bits would add hundreds of spurious directions to a gradient of low
        rank, and the nuclear norm counts them.
        """
        weights = [layer.weight for layer in layers.values()]
        sums = {name: torch.zeros_like(layer.weight, dtype=torch.float32).flatten(1) for name, layer in layers.items()}
        count = 0
        with self.measuring(training), in_float32(self.model), torch.enable_grad():
            for batch in self.batches(samples):
                size = count_examples(batch)
                grads = torch.autograd.grad(self.loss_fn(batch) * size, weights, materialize_grads=True)
                for sum_OI, grad in zip(sums.values(), grads, strict=True):
                    sum_OI += grad.flatten(1)
                count += size
        count = int(total(torch.tensor(count)))
        require(count, "The task ended with no batch to measure it on.")
        means = {name: part.double() / count for name, part in _summed(sums, "gradient").items()}
        return {name: mean.mT if is_transposed(layers[name]) else mean for name, mean in means.items()}

    @contextmanager
    def measuring(self, training: bool) -> Iterator[None]:
        modes = [(module, module.training) for module in self.model.modules()]
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()] if training else []
        self.model.train(training)
        fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # it would hand a padded batch to the hooks as a nested tensor
        try:
            with torch.compiler.set_stance("force_eager"):  # one pass does not repay compiling for it
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fused)
            for module, mode in modes:
                module.training = mode
            for buffer, saved in buffers:
                buffer.copy_(saved)


def add_inputs(row_sum: RowSum, layer: Layer, inputs: Tensor) -> None:
    # A few examples at a time, since a convolution's patches take many times the memory of its input.
    for part in [inputs] if isinstance(layer, nn.Linear) else inputs.split(32):
        row_sum.add(input_rows(layer, part))


def summed_spectrum(row_sum: RowSum) -> Spectrum:
    """The spectrum of the rows of all processes."""
    parts = gathered([row_sum.spectrum()])
    return parts[0] if len(parts) == 1 else Spectrum.of_rows(torch.cat([part.rows() for part in parts]))


def _summed(statistics: Mapping[str, Tensor], kind: str) -> dict[str, Tensor]:
    sums = {name: total(tensor) for name, tensor in statistics.items()}
    for name, tensor in sums.items():
        require(tensor.isfinite().all(), _NOT_FINITE.format(kind, name))
    return sums
