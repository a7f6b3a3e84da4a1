"""The bottleneck adapter as a PEFT method. Importing this module registers it.

With h the residual stream after attention, an adapted layer of CLIP or SigLIP computes

    h + mlp(layer_norm2(h)) + scale · up(dropout(relu(down(h))))

The adapter reads h itself, which a wrapper around `mlp` never sees. So a second wrapper, around `layer_norm2`, hands
h on beside its own output, and the layer's code stays as it is. ViT and DINOv2 are alike but for the names, and
DINOv2's layer scale multiplies the adapter's output with the MLP's.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from peft import PeftConfig, PeftType
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import register_peft_method
from torch import Tensor, nn

from hf_nullspace.backbones.experts import GatedUp, Router, Token
from hf_nullspace.config import MAX_UNITS, TOWERS
from hf_nullspace.errors import require, unknown


def _add_peft_type(name: str) -> PeftType:
    """Extend PEFT's enum of methods, because `register_peft_method` refuses any name that is not in it."""
    if name not in PeftType.__members__:
        member = str.__new__(PeftType, name)
        member._name_ = member._value_ = name
        type.__setattr__(PeftType, name, member)
        PeftType._member_map_[name] = PeftType._value2member_map_[name] = member
        PeftType._member_names_.append(name)
    return PeftType[name]


_PEFT_TYPE = _add_peft_type("NULLSPACE")


def require_towers(towers: list[str], layers: list[int] | None) -> None:
    for tower in towers:
        if tower not in TOWERS:
            raise unknown("adapter tower", tower, TOWERS)
    require(towers, "The adapter's towers are empty; name vision, text or both.")
    require(layers != [], "The adapter's layers are empty; leave them out to adapt all.")


@dataclass
class NullSpaceAdapterConfig(PeftConfig):
    """Bottleneck adapters beside the MLPs of CLIP, SigLIP, ViT or DINOv2. Untrained, they change nothing.

    Args:
        towers: `"vision"`, `"text"` or both.
        layers: The indices of the layers to adapt, in each of those towers. By default, all.
        bottleneck: The adapter's hidden width.
        dropout: Applied to the hidden units in training.
        scale: The factor on the adapter's output.
        use_bias: Whether `down` and `up` have biases.
        experts: With more than one, each layer has that many adapters, and a router that mixes them.
        top_k: The number of experts that the router picks for an image or a prompt.
    """

    towers: list[str] = field(default_factory=lambda: list(TOWERS))
    layers: list[int] | None = None
    bottleneck: int = 64
    dropout: float = 0.1
    scale: float = 0.1
    use_bias: bool = True
    experts: int = 1
    top_k: int = 2
    modules_to_save: list[str] | None = None

    def __post_init__(self) -> None:
        self.towers = [self.towers] if isinstance(self.towers, str) else list(self.towers)
        self.layers = None if self.layers is None else list(self.layers)
        require_towers(self.towers, self.layers)
        require(self.bottleneck >= 1, f"The adapter's bottleneck={self.bottleneck} must be at least 1.")
        require(0 <= self.dropout < 1, f"The adapter's dropout={self.dropout} is outside [0, 1).")
        require(min(self.experts, self.top_k) >= 1, "The adapter's experts and top_k must be at least 1.")
        units = self.bottleneck * self.experts
        require(units <= MAX_UNITS, f"The adapter has {units:,} hidden units in a layer; the limit is {MAX_UNITS:,}.")
        require(math.isfinite(self.scale), f"The adapter's scale={self.scale} is not finite.")
        super().__post_init__()
        self.peft_type = _PEFT_TYPE

    @property
    def target_modules(self) -> str:
        layers = r"\d+" if self.layers is None else "|".join(map(str, self.layers))
        # `encoder.layers` leaves out the MLP of SigLIP's pooling head.
        patterns = [rf"(.*\.)?({'|'.join(self.towers)})_model\.encoder\.layers\.({layers})\.(layer_norm2|mlp)"]
        patterns.append(rf"encoder\.layers\.({layers})\.(layer_norm2|mlp)")  # one of those towers on its own
        if "vision" in self.towers:
            patterns.append(rf"timm_model\.blocks\.({layers})\.(norm2|mlp)")
            patterns.append(rf"(vit\.)?layers\.({layers})\.(layernorm_after|mlp)")
            patterns.append(rf"(dinov2\.)?encoder\.layer\.({layers})\.(norm2|mlp)")
        return "|".join(patterns)


class _Wrapper(nn.Module, BaseTunerLayer):
    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer = base_layer
        self._disable_adapters = False
        self.merged_adapters = []

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        raise NotImplementedError("A bottleneck adapter is not linear, so it cannot be merged into the base weights.")


class _NormWithInput(_Wrapper):
    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.base_layer(hidden), hidden


class AdaptedMLP(_Wrapper):
    adapter_layer_names = ("nullspace_down", "nullspace_up", "nullspace_router")
    other_param_names = ("nullspace_dropout", "scale")

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__(base_layer)
        self.nullspace_down = nn.ModuleDict()
        self.nullspace_up = nn.ModuleDict()
        self.nullspace_router = nn.ModuleDict()
        self.nullspace_dropout = nn.ModuleDict()
        self.scale: dict[str, float] = {}

    def add_adapter(self, name: str, config: NullSpaceAdapterConfig, token: Token) -> None:
        """`token` is what a router reads of its layer's input."""
        weight = next(self.base_layer.parameters())
        width = weight.shape[1]
        down = nn.Linear(width, config.bottleneck * config.experts, config.use_bias)
        if config.experts == 1:
            up = nn.Linear(config.bottleneck, width, config.use_bias)
        else:
            up = GatedUp(config.bottleneck, config.experts, width, config.use_bias)
            self.nullspace_router[name] = Router(width, config.experts, config.top_k, token)
        for parameter in (*up.parameters(), *([down.bias] if config.use_bias else [])):
            nn.init.zeros_(parameter)
        self.nullspace_down[name], self.nullspace_up[name] = down, up
        if not down.weight.is_meta:  # PEFT's `low_cpu_mem_usage` fills such weights in later
            for parts in (self.nullspace_down, self.nullspace_up, self.nullspace_router):
                if name in parts:
                    parts[name].to(weight.device)
        self.nullspace_dropout[name] = nn.Dropout(config.dropout)
        self.scale[name] = config.scale
        self.set_adapter(self.active_adapters, inference_mode=config.inference_mode)

    def forward(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        normalized, hidden = inputs
        output = self.base_layer(normalized)
        for name in () if self.disable_adapters else self.active_adapters:
            if name in self.nullspace_down:
                down: Any = self.nullspace_down[name]
                units = self.nullspace_dropout[name](down(self._cast_input_dtype(hidden, down.weight.dtype)).relu())
                up: Any = self.nullspace_up[name]
                if name in self.nullspace_router:
                    units = up.gated(units, self.nullspace_router[name](hidden))
                output = torch.add(output, up(units), alpha=self.scale[name]).to(output.dtype)
        return output


class _Tuner(BaseTuner):
    prefix = "nullspace_"
    tuner_layer_cls = _Wrapper
    target_module_mapping = {}  # noqa: RUF012

    def _prepare_adapter_config(self, peft_config: Any, model_config: dict[str, Any]) -> PeftConfig:
        for tower in peft_config.towers:
            if depth := model_config.get(f"{tower}_config", model_config).get("num_hidden_layers"):
                missing = [layer for layer in peft_config.layers or [] if not 0 <= layer < depth]
                require(
                    not missing, f"The adapter's layers {missing} are not among the {tower} tower's 0 to {depth - 1}."
                )
        return peft_config

    def inject_adapter(self, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        config: Any = self.peft_config[adapter_name]
        self._prepare_adapter_config(config, self.get_model_config(model))
        found = [
            name.endswith(".mlp") for name, _ in model.named_modules() if re.fullmatch(config.target_modules, name)
        ]
        require(
            found and 2 * sum(found) == len(found),
            f"The bottleneck adapter fits the {' and '.join(config.towers)} layers of CLIP, SigLIP, ViT and DINOv2, "
            f"and {type(model).__name__} has none. Use the adapter lora.",
        )
        super().inject_adapter(model, adapter_name, *args, **kwargs)

    def _create_and_replace(
        self,
        peft_config: Any,
        adapter_name: str,
        target: nn.Module,
        target_name: str,
        parent: nn.Module,
        current_key: str,
        parameter_name: str | None = None,
    ) -> None:
        if not isinstance(target, _Wrapper):
            target = (AdaptedMLP if target_name == "mlp" else _NormWithInput)(target).train(target.training)
            setattr(parent, target_name, target)
        if isinstance(target, AdaptedMLP):
            # SigLIP has no class token, and its text tower pools the last position.
            token: Token = "last" if "text_model" in current_key else "mean"
            is_siglip = self.model.config.model_type.startswith("siglip")
            target.add_adapter(adapter_name, peft_config, token if is_siglip else "first")

    def _replace_module(self, parent: nn.Module, child_name: str, new_module: nn.Module, child: nn.Module) -> None:
        setattr(parent, child_name, new_module)  # the stock version copies a `weight`, which an MLP does not have


register_peft_method(name="nullspace", config_cls=NullSpaceAdapterConfig, model_cls=_Tuner)
