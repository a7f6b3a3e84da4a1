"""A tower's stack of like layers, and passes through it that start late or stop early.

The tower's own code runs as it is. Only the list that it loops over yields other items, and only in this thread.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn


def find_stack(tower: Any) -> tuple[str, Any] | None:
    """The name and the list of a transformer's layers; None for a tower in stages, such as a ResNet or Swin."""
    for name, module in tower.named_modules():
        if isinstance(module, nn.ModuleList | nn.Sequential):
            whole = len(module) == getattr(tower.config, "num_hidden_layers", None) or name == "timm_model.blocks"
            if whole and len({tuple(p.shape for p in layer.parameters()) for layer in module}) == 1:
                return name, module
    return None


def layer_at(depth: float, num_layers: int) -> int:
    """The index of the layer whose input lies at this share of a stack's depth."""
    return min(max(round(depth * num_layers), 1), num_layers - 1)


@dataclass
class Pass:
    start: int = 0
    start_BTD: Tensor | None = None
    """The input of the layer `start`. The layers before it are left out."""
    watched: int | None = None
    stop: bool = False
    """End the pass where it reaches the watched layer."""
    seen_BTD: Any = None
    """The input of the watched layer."""

    def through(self, index: int, layer: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if index == self.start and self.start_BTD is not None:
            hidden_states = self.start_BTD
        if index == self.watched:
            self.seen_BTD = hidden_states
            if self.stop:
                raise _Reached
        return layer(hidden_states, *args, **kwargs)


class _Reached(Exception):
    pass


class _Current(threading.local):
    run: Pass | None = None


_current = _Current()


class _Steered:
    def __iter__(self) -> Iterator[Any]:
        layers, run = super().__iter__(), _current.run  # type: ignore[misc]
        if run is None:
            return layers
        return (partial(run.through, index, layer) for index, layer in enumerate(layers) if index >= run.start)


class _SteeredList(_Steered, nn.ModuleList):
    pass


class _SteeredSequential(_Steered, nn.Sequential):
    pass


def steer(stack: nn.Module) -> None:
    stack.__class__ = _SteeredSequential if isinstance(stack, nn.Sequential) else _SteeredList


@contextmanager
def passing(run: Pass) -> Iterator[Pass]:
    _current.run = run
    try:
        with suppress(_Reached):
            yield run
    finally:
        _current.run = None
