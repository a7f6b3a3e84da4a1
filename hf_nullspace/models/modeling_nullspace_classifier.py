"""An image classifier exported by hf-nullspace: a vision tower, bottleneck adapters and a linear head.

This file is copied into each exported folder, and so imports nothing but torch and transformers.
"""

from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import ImageClassifierOutput


class NullSpaceClassifierConfig(PreTrainedConfig):
    """
    Args:
        projection_dim: The size of CLIP's projection of the pooled embedding; None for other towers.
        adapted_layers: For each layer with an adapter, its module name and that of the norm before its MLP.
        token_layer: The head also reads the mean of the tokens that enter this layer.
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
        token_layer: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.vision_config = AutoConfig.for_model(**vision_config) if isinstance(vision_config, dict) else vision_config
        self.projection_dim, self.adapted_layers = projection_dim, adapted_layers or {}
        self.bottleneck, self.adapter_scale, self.adapter_bias = bottleneck, adapter_scale, adapter_bias
        self.token_layer = token_layer
        super().__init__(**kwargs)


class _Adapter(nn.Module):
    """Adds scale · up(relu(down(h))) to an MLP's output, where h is the input of the norm before it."""

    def __init__(self, config: NullSpaceClassifierConfig) -> None:
        super().__init__()
        self.down = nn.Linear(config.vision_config.hidden_size, config.bottleneck, config.adapter_bias)
        self.up = nn.Linear(config.bottleneck, config.vision_config.hidden_size, config.adapter_bias)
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
        width, projected = config.vision_config.hidden_size, config.projection_dim
        options = {"add_pooling_layer": False} if config.vision_config.model_type == "vit" else {}
        self.tower = AutoModel.from_config(config.vision_config, **options)
        self.adapters = nn.ModuleList()
        for layer, norm in config.adapted_layers.items():
            adapter = _Adapter(config)
            adapter.attach(self.tower.get_submodule(f"{layer}.{norm}"), self.tower.get_submodule(f"{layer}.mlp"))
            self.adapters.append(adapter)
        self.projection = nn.Linear(width, projected, bias=False) if projected else nn.Identity()
        self.classifier = nn.Linear(
            (projected or width) + (0 if config.token_layer is None else width), len(config.id2label or ())
        )
        self.post_init()

    def forward(self, pixel_values: torch.Tensor) -> ImageClassifierOutput:
        layer, unit = self.config.token_layer, nn.functional.normalize
        output = self.tower(pixel_values=pixel_values, output_hidden_states=layer is not None)
        pooled = output.last_hidden_state[:, 0] if output.pooler_output is None else output.pooler_output
        parts = [self.projection(pooled), *([] if layer is None else [output.hidden_states[layer].mean(1)])]
        return ImageClassifierOutput(logits=self.classifier(unit(torch.cat([unit(part) for part in parts], 1))))
