"""Replaying a whole training step as one CUDA graph."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

Batch = dict[str, Tensor]


class CapturedStep:
    """Runs a step that reads nothing back to the host, from a graph for each shape of batch.

    A shape's first step runs as it is, which lets cuDNN choose its kernels. A short batch gets a graph of its own,
    since padding it would change the batch statistics.
    """

    def __init__(self, step: Callable[[Batch], Tensor]) -> None:
        self._step = step
        self._constants: Hashable = None
        self._warm: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[Batch, Callable[[], Tensor]]] = {}

    def __call__(self, batch: Batch, constants: Hashable) -> Tensor:
        """`constants` are the host's values that a graph would freeze, such as the rate. New ones start new graphs."""
        if constants != self._constants:
            self._constants, self._graphs = constants, {}
        shapes = tuple(tensor.shape for tensor in batch.values())
        if shapes not in self._warm:
            self._warm.add(shapes)
            return self._step(batch)
        if shapes not in self._graphs:
            static = {key: torch.empty_like(tensor) for key, tensor in batch.items()}
            self._graphs[shapes] = static, capture(lambda: self._step(static))
        static, replay = self._graphs[shapes]
        torch._foreach_copy_(list(static.values()), list(batch.values()))
        return replay().clone()


def capture(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Record the function's kernels without running them. Each call of the result runs them once."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = function()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
