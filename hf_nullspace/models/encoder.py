"""A backbone with adapters, as functions that give raw embeddings.

Shapes: B images, C prompts, T tokens, D the embedding size.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from threading import get_ident
from typing import Any

import torch
from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor, nn

from hf_nullspace.models.adapter import NullSpaceAdapterConfig
from hf_nullspace.models.checkpoint import Checkpoint
from hf_nullspace.models.speedups import speed_up, transformer_layers
from hf_nullspace.models.task_scaling import is_scaling, scaling_state, shape_scalings
from hf_nullspace.models.weights import copy_to_cpu, require_fitting


def layer_at(depth: float, config: Any) -> int:
    """The index of the layer whose input lies at this share of a tower's depth."""
    return min(max(round(depth * config.num_hidden_layers), 1), config.num_hidden_layers - 1)


class Encoder(nn.Module):
    """Takes over `model`. Its layers compute in `dtype`; adapter weights and embeddings are always float32."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Any,
        adapter: NullSpaceAdapterConfig,
        device: torch.device,
        dtype: torch.dtype,
        seed: int,
    ) -> None:
        super().__init__()
        self.checkpoint, self.device, self.dtype, self.is_compiled = checkpoint, device, dtype, False
        # With `auto_mapping`, `AutoPeftModel` can load a saved adapter.
        auto_mapping = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
        self.config = replace(adapter, base_model_name_or_path=None, auto_mapping=auto_mapping)
        speed_up(model, device, dtype)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.peft_model = get_peft_model(model, self.config)
        self.to(device).eval()

    @property
    def base(self) -> Any:
        return self.peft_model.get_base_model()

    @property
    def vision_tower(self) -> Any:
        return getattr(self.base, "vision_model", self.base)

    @property
    def has_text(self) -> bool:
        return self.checkpoint.has_text

    @property
    def adapts_text(self) -> bool:
        return self.has_text and "text" in self.config.towers

    @property
    def embedding_size(self) -> int:
        projected = hasattr(self.base, "visual_projection")
        return self.base.config.projection_dim if projected else self.vision_tower.config.hidden_size

    @property
    def image_size(self) -> int | None:
        """None if any will do."""
        return None if self.checkpoint.model_type == "dinov2" else self.vision_tower.config.image_size

    def image_features(self, pixel_values: Tensor) -> Tensor:
        return self._embed(self.vision_tower, "visual_projection", pixel_values)

    def wide_features(self, pixel_values: Tensor, depth: float) -> Tensor:
        """The unit embedding and, from the same pass, the unit mean of the tokens at this share of the depth."""
        means_BD: dict[int, Tensor] = {}  # by thread, since several may share the model

        def watch(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            means_BD[get_ident()] = inputs[0].float().mean(1)

        layer = transformer_layers(self.vision_tower)[layer_at(depth, self.vision_tower.config)]
        with layer.register_forward_pre_hook(watch):
            z_BD = self.image_features(pixel_values)
        return torch.cat([nn.functional.normalize(part, dim=1) for part in (z_BD, means_BD[get_ident()])], 1)

    def text_features(self, input_ids_CT: Tensor) -> Tensor:
        return self._embed(self.base.text_model, "text_projection", input_ids_CT)

    def tokenize(self, prompts: Sequence[str]) -> Tensor:
        """SigLIP pools the last position, so it needs its full length. CLIP's causal mask hides any padding."""
        config = self.base.config
        return self._tokenizer(
            list(prompts),
            padding="max_length" if config.model_type == "siglip" else "longest",
            max_length=config.text_config.max_position_embeddings,
            truncation=True,
            split_special_tokens=True,  # in a class name, `</s>` is text
            return_tensors="pt",
        )["input_ids"].to(self.device)

    def compile_layers(self, backend: str | None, mode: str | None) -> None:
        """Compile the vision layers one by one: they share their code, so all but the first reuse its graph."""
        if not self.is_compiled:
            for layer in transformer_layers(self.vision_tower):
                # Only `forward`: a compiled call would skip the hook of `wide_features`.
                layer.forward = torch.compile(layer.forward, backend=backend or "inductor", mode=mode)
        self.is_compiled = True

    def weights(self) -> dict[str, Tensor]:
        """A copy of the adapter's weights, under the names of PEFT's files, and of any task scalings."""
        # PEFT would otherwise ask the Hub whether the vocabulary has changed.
        state = get_peft_model_state_dict(self.peft_model, save_embedding_layers=False)
        adapter = {name: tensor for name, tensor in state.items() if not is_scaling(name)}
        return copy_to_cpu(adapter | scaling_state(self.peft_model))

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        scalings = {name: tensor for name, tensor in weights.items() if is_scaling(name)}
        shape_scalings(self.peft_model, {name: tensor.shape for name, tensor in scalings.items()})
        require_fitting(weights, self.weights())
        set_peft_model_state_dict(self.peft_model, {name: weights[name] for name in weights.keys() - scalings.keys()})
        self.peft_model.load_state_dict(scalings, strict=False)

    @cached_property
    def _tokenizer(self) -> Any:
        return self.checkpoint.load_tokenizer()

    def _embed(self, tower: nn.Module, projection: str, inputs: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            output = tower(inputs)
        # ViT has no pooler here, and uses its class token.
        pooled = (output.last_hidden_state[:, 0] if output.pooler_output is None else output.pooler_output).float()
        with torch.autocast(self.device.type, enabled=False):
            if hasattr(self.base, projection):  # CLIP only
                pooled = getattr(self.base, projection)(pooled)
            return pooled
