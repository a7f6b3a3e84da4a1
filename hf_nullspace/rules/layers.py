"""Choosing the layers to protect, in any model."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor, nn

from hf_nullspace.errors import UsageError, require
from hf_nullspace.rules.padding import real_tokens
from hf_nullspace.rules.views import views

Layer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
_Norm = nn.modules.batchnorm._NormBase | nn.LayerNorm | nn.GroupNorm | nn.RMSNorm


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Modules under the names that they have in the bare model, so that a memory outlives any wrapping."""
    shown: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        name = re.sub(r"_orig_mod\.|\.modules_to_save\.[^.]+", "", name).rpartition("base_model.model.")[2]
        own = {name + ending: view for ending, view in views(module).items()}
        if name not in shown:
            yield from ({name: module} | own).items()
        shown |= own


def input_size(layer: Layer) -> int:
    return layer.in_features if isinstance(layer, nn.Linear) else layer.weight[0].numel()


def input_rows(layer: Layer, inputs: Tensor) -> Tensor:
    """The rows X of a layer's input for which its output is X Wᵀ: one per token or, in a convolution, per patch."""
    if isinstance(layer, nn.Linear):
        return real_tokens(inputs)
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    patches = nn.functional.pad(inputs, layer._reversed_padding_repeated_twice, mode)
    for axis, (size, stride, dilation) in enumerate(zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)):
        patches = patches.unfold(2 + axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    return patches.movedim(1, 1 + len(layer.kernel_size)).reshape(-1, input_size(layer))


def in_text_tower(name: str) -> bool:
    return "text_model" in name.split(".")


def require_same_layers(remembered: Iterable[str], found: Iterable[str]) -> None:
    """A memory whose layers cannot be found would protect nothing, in silence."""
    lost = sorted(set(remembered) - set(found))
    require(not lost, f"The method's memory is for layers that this model does not have: {', '.join(lost[:3])}.")


@dataclass(frozen=True)
class LayerChoice:
    """Settings that pick among a model's trainable linear, convolution and normalisation layers."""

    exclude_modules: str | None = None
    """A regular expression for the whole names of modules or parameters that train freely, such as heads."""
    protect_text: bool = False
    """Protect the text tower of a CLIP-like model too."""

    def __post_init__(self) -> None:
        try:
            re.compile(self.exclude_modules or "")
        except re.error as error:
            raise UsageError(f"exclude_modules={self.exclude_modules!r} is no regular expression: {error}.") from error

    def layers(self, model: nn.Module) -> dict[str, Layer]:
        layers = {
            name: module
            for name, module in self.chosen(model)
            if isinstance(module, Layer) and module.weight.requires_grad
        }
        require(layers, "The model has no trainable linear or convolution layer to protect, outside a text tower.")
        for name, layer in layers.items():
            require(
                isinstance(layer.weight, nn.Parameter) and getattr(layer, "groups", 1) == 1,
                f"{name} is a grouped convolution or has a computed weight, and cannot be protected. "
                "Freeze it, or name it in exclude_modules.",
            )
        return layers

    def norm_parameters(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """The trainable ones, as `LAYER/weight` and `LAYER/bias`."""
        norms = [(name, module) for name, module in self.chosen(model) if isinstance(module, _Norm)]
        return {f"{name}/{key}": p for name, norm in norms for key, p in norm.named_parameters() if p.requires_grad}

    def batch_norms(self, model: nn.Module) -> list[nn.modules.batchnorm._NormBase]:
        return [module for _, module in self.chosen(model) if isinstance(module, nn.modules.batchnorm._NormBase)]

    def chosen(self, model: nn.Module) -> list[tuple[str, nn.Module]]:
        modules = list(named_modules(model))
        if self.exclude_modules:
            names = [*dict(modules), *(key for name, module in modules for key, _ in _own_parameters(name, module))]
            require(
                any(map(self._excludes, names)), f"exclude_modules={self.exclude_modules!r} matches no layer's name."
            )
        modules = [(name, module) for name, module in modules if not self._excludes(name)]
        return [(name, module) for name, module in modules if self.protect_text or not in_text_tower(name)]

    def other_parameters(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """The trainable ones that are neither excluded nor part of a trainable layer or a norm."""
        return {
            key: parameter
            for name, module in self.chosen(model)
            if not (isinstance(module, _Norm) or (isinstance(module, Layer) and module.weight.requires_grad))
            for key, parameter in _own_parameters(name, module)
            if parameter.requires_grad and not self._excludes(key)
        }

    def _excludes(self, name: str) -> bool:
        """A module's parts are excluded with it."""
        outer = accumulate(name.split("."), "{}.{}".format)
        return bool(self.exclude_modules) and any(re.fullmatch(self.exclude_modules or "", part) for part in outer)


def _own_parameters(name: str, module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """Not those of its submodules or its views."""
    viewed = {parameter for view in views(module).values() for parameter in view.parameters()}
    return [(key, p) for key, p in module.named_parameters(name, recurse=False) if p not in viewed]
