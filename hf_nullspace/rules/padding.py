"""Leaving padding out of what a layer is seen to read. The masks are taken from the model's own calls."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

_MASKS = ("attention_mask", "key_padding_mask")
# For each call that is under way, the masks that it was given, true for real tokens.
_calls: list[list[Tensor]] = []


def real_tokens(inputs: Tensor) -> Tensor:
    """One row for each token that is not padding. The innermost mask of a fitting shape decides."""
    rows_NI = inputs.reshape(-1, inputs.shape[-1])
    for mask in (mask for masks in reversed(_calls) for mask in masks):
        if inputs.shape[:-1] in (mask.shape, (mask.numel(),)):
            return rows_NI[mask.flatten().to(inputs.device)]
    return rows_NI


@contextmanager
def masks_of(batch: Any) -> Iterator[None]:
    """For a batch whose mask the model never sees."""
    _calls.append(_masks(batch) if isinstance(batch, Mapping) else [])
    try:
        yield
    finally:
        _calls.pop()


def watch_masks(model: nn.Module) -> ExitStack:
    """Follow the masks that the model's modules are called with, until the result is closed."""
    hooks = ExitStack()
    for module in model.modules():
        names = list(inspect.signature(type(module).forward).parameters)[1:]
        if any(name.endswith(_MASKS) for name in names):
            attentions = [part for part in module.modules() if isinstance(part, nn.MultiheadAttention)]
            enter = partial(_enter, names, any(not attention.batch_first for attention in attentions))
            hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(_leave, always_call=True))
    return hooks


def _enter(names: list[str], tokens_first: bool, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    given = dict(zip(names, args, strict=False)) | kwargs
    masks = _masks(given)
    if getattr(getattr(module, "config", None), "is_encoder_decoder", False) and given.get("labels") is not None:
        masks.append(given["labels"] != -100)  # a decoder's inputs are its labels, and often have no mask
    _calls.append([mask.t() if tokens_first else mask for mask in masks])


def _leave(*_: Any) -> None:
    _calls.pop()


def _masks(given: Mapping[Any, Any]) -> list[Tensor]:
    """transformers marks the real tokens, and torch marks the padding."""
    return [
        mask != 0 if name.endswith("attention_mask") else mask == 0
        for name, mask in given.items()
        if str(name).endswith(_MASKS) and isinstance(mask, Tensor) and mask.ndim == 2
    ]
