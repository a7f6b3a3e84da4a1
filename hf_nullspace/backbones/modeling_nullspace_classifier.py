"""An image classifier exported by hf-nullspace: a vision tower, any bottleneck adapters, and a linear head.

This file goes into each exported folder, with `head_scores`, and so imports nothing else but torch and transformers.
"""

from dataclasses import dataclass
from threading import get_ident
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import ImageClassifierOutput

from .head_scores import CLASS_IDS, UNKNOWN_BELOW, class_logits, familiarity


def drop_pooler(tower: Any) -> bool:
    """The dense pooler of ViT and its kin is not in classification checkpoints. They use the class token."""
    dense = hasattr(getattr(tower, "pooler", None), "dense")
    if dense:
        tower.pooler = None
    return dense


def pooled(output: Any) -> torch.Tensor:
    """A tower's own pooled output; or else its first token, or the mean of its last map."""
    if getattr(output, "pooler_output", None) is not None:
        return output.pooler_output.flatten(1)
    hidden = output.last_hidden_state
    return hidden[:, 0] if hidden.dim() == 3 else hidden.flatten(2).mean(2)


class NullSpaceClassifierConfig(PreTrainedConfig):
    """
    Args:
        projection_dim: The size of CLIP's projection of the pooled embedding; None for other towers.
        adapted_layers: For each layer with an adapter, its module name and that of the norm before its MLP.
        token_layer: The name of a layer. The head also reads the mean of the tokens that enter it.
        sizes: Those of the tower's pooled output and of all that the head reads.
        tower_options: What each pass of the tower is told.
        head_shapes: Those of the head's tensors, apart from its weight and bias.
    """

    model_type = "nullspace_classifier"
    sub_configs = {"vision_config": AutoConfig}  # noqa: RUF012

    def __init__(
        self,
        vision_config: Any = None,
        projection_dim: int | None = None,
        adapted_layers: dict[str, str] | None = None,
        bottleneck: int = 64,
        adapter_scale: float = 0.1,
        adapter_bias: bool = True,
        token_layer: str | None = None,
        sizes: tuple[int, int] = (1, 1),
        tower_options: dict[str, Any] | None = None,
        head_shapes: dict[str, list[int]] | None = None,
        **kwargs: Any,
    ) -> None:
        self.vision_config = AutoConfig.for_model(**vision_config) if isinstance(vision_config, dict) else vision_config
        self.projection_dim, self.adapted_layers = projection_dim, adapted_layers or {}
        self.bottleneck, self.adapter_scale, self.adapter_bias = bottleneck, adapter_scale, adapter_bias
        self.token_layer, self.sizes, self.tower_options = token_layer, sizes, tower_options or {}
        self.head_shapes = head_shapes or {}
        super().__init__(**kwargs)


@dataclass
class NullSpaceClassifierOutput(ImageClassifierOutput):
    """Both are None for a head that cannot tell."""

    familiarity: torch.Tensor | None = None
    unknown: torch.Tensor | None = None


class _Adapter(nn.Module):
    """Adds scale · up(relu(down(h))) to an MLP's output, where h is the input of the norm before it."""

    def __init__(self, config: NullSpaceClassifierConfig, width: int) -> None:
        super().__init__()
        self.down = nn.Linear(width, config.bottleneck, config.adapter_bias)
        self.up = nn.Linear(config.bottleneck, width, config.adapter_bias)
        self.scale = config.adapter_scale

    def attach(self, norm: nn.Module, mlp: nn.Module) -> None:
        # h travels beside the norm's output and not in an attribute, so that threads can share the model.
        norm.register_forward_hook(lambda module, inputs, output: (output, inputs[0]))
        mlp.register_forward_pre_hook(lambda module, inputs: inputs[0])
        plain = mlp.forward
        mlp.forward = lambda normalized, hidden: plain(normalized) + self.scale * self.up(self.down(hidden).relu())


class NullSpaceClassifier(PreTrainedModel):
    config_class = NullSpaceClassifierConfig
    main_input_name = "pixel_values"
    _supports_sdpa = True

    def __init__(self, config: NullSpaceClassifierConfig) -> None:
        super().__init__(config)
        self.tower = AutoModel.from_config(config.vision_config)
        drop_pooler(self.tower)
        self.adapters = nn.ModuleList()
        for layer, name in config.adapted_layers.items():
            norm: Any = self.tower.get_submodule(f"{layer}.{name}")
            adapter = _Adapter(config, len(norm.weight))
            adapter.attach(norm, self.tower.get_submodule(f"{layer}.mlp"))
            self.adapters.append(adapter)
        projected = config.projection_dim
        self.projection = nn.Linear(config.sizes[0], projected, bias=False) if projected else nn.Identity()
        self.classifier = nn.Linear(config.sizes[1], len(config.id2label or ()))
        for name, shape in config.head_shapes.items():
            self.classifier.register_buffer(name, torch.zeros(shape, dtype=torch.long if name in CLASS_IDS else None))
        self._tokens: dict[int, torch.Tensor] = {}  # by thread, since several may share the model
        if config.token_layer:
            self.tower.get_submodule(config.token_layer).register_forward_pre_hook(self._watch)
        self.post_init()

    def _watch(self, layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        self._tokens[get_ident()] = inputs[0].mean(1)

    def features(self, pixel_values: torch.Tensor) -> torch.Tensor:
        parts = [self.projection(pooled(self.tower(pixel_values, **self.config.tower_options)))]
        parts += [self._tokens.pop(get_ident())] if self.config.token_layer else []
        return nn.functional.normalize(torch.cat([nn.functional.normalize(part) for part in parts], 1))

    def forward(self, pixel_values: torch.Tensor) -> NullSpaceClassifierOutput:
        return self.answer(self.features(pixel_values))

    def answer(self, z: torch.Tensor) -> NullSpaceClassifierOutput:
        head = {name: getattr(self.classifier, name) for name in ("weight", "bias", *self.config.head_shapes)}
        familiar = familiarity(z, head) if "means" in head else None
        unknown = None if familiar is None else familiar < UNKNOWN_BELOW
        logits: Any = class_logits(z, head)
        return NullSpaceClassifierOutput(logits=logits, familiarity=familiar, unknown=unknown)
