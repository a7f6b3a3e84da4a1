"""Matrices that are linear maps in all but their class, shown to the rules as linear layers."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_nullspace.rules.padding import real_tokens


class View(nn.Linear):
    """It shares its owner's parameters and is never called. Its hooks fire when the owner is.

    Args:
        read: Given the arguments of the owner's call, the inputs of this map.
    """

    def __init__(self, owner: nn.Module, weight: Any, bias: Any, read: Callable[..., Tensor]) -> None:
        nn.Module.__init__(self)
        vars(self).update(owner=owner, read=read)
        self.weight, self.bias = weight, bias
        self.out_features, self.in_features = weight.shape[::-1] if is_transposed(self) else weight.shape

    def register_forward_pre_hook(self, hook: Any, **_: Any) -> Any:
        owner, read = vars(self)["owner"], vars(self)["read"]
        return owner.register_forward_pre_hook(
            lambda _, args, kwargs: hook(self, (read(*args, **kwargs),)), with_kwargs=True
        )

    def register_forward_hook(self, hook: Any, **_: Any) -> Any:
        """Attention does not show what its input projections put out, so they get zeros that no loss depends on."""
        owner, read = vars(self)["owner"], vars(self)["read"]

        def after(_: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
            if isinstance(owner, nn.MultiheadAttention):
                output = (
                    output[0] if self.weight is owner.out_proj.weight else output[0].new_zeros(1, self.out_features)
                )
            hook(self, (read(*args, **kwargs),), output)

        return owner.register_forward_hook(after, prepend=True, with_kwargs=True)


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's `Conv1D` holds its weight as inputs by outputs."""
    return isinstance(vars(layer).get("owner"), Conv1D)


def views(module: nn.Module) -> dict[str, View]:
    """Those of a module, each under what it adds to the module's name."""
    if isinstance(module, Conv1D):
        return {"": View(module, module.weight, module.bias, lambda x: x)}
    if not isinstance(module, nn.MultiheadAttention):
        return {}
    found = {".out_proj": View(module, module.out_proj.weight, module.out_proj.bias, partial(_attended, module))}
    for name, places in {"in_proj": (0, 1, 2), "q_proj": (0,), "k_proj": (1,), "v_proj": (2,)}.items():
        if (weight := getattr(module, f"{name}_weight")) is not None:
            found[f".{name}"] = View(module, weight, module.in_proj_bias, partial(_projected, places))
    return found


def _projected(places: tuple[int, ...], query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    """One matrix holds the three projections, so it is protected for the inputs of all."""
    distinct = dict.fromkeys((query, key, value)[place] for place in places)
    return torch.cat([real_tokens(inputs) for inputs in distinct])


@torch.no_grad()
def _attended(attention: nn.MultiheadAttention, *args: Any, **kwargs: Any) -> Tensor:
    """Attention never calls `out_proj`. Its input is the output of a twin in which that is the identity."""
    twin, identity = copy.copy(attention), nn.Module()
    identity.weight = torch.eye(attention.embed_dim).to(attention.out_proj.weight)
    identity.bias = identity.weight.new_zeros(attention.embed_dim)
    twin._modules, twin.training = {"out_proj": identity}, False
    return twin.forward(*args, **kwargs)[0]
