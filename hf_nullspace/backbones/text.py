"""The text tower of CLIP or SigLIP, which turns the names of classes into a head.

Shapes: C prompts, T tokens, D the embedding size.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from hf_nullspace.backbones.checkpoint import Checkpoint
from hf_nullspace.backbones.linear import Linear


def class_prompt(template: str, name: str) -> str:
    """Put a name into the template, as words: `001.Black_footed_Albatross` becomes `Black footed Albatross`."""
    return template.replace("{}", re.sub(r"^\d+\.(?=\D)", "", name).replace("_", " ").strip())


class TextTower:
    def __init__(self, model: Any, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self.model, self.checkpoint, self.dtype = model, checkpoint, dtype
        self._parts = nn.ModuleList([model.text_model, getattr(model, "text_projection", nn.Identity())])
        self.adapts = any(isinstance(module, BaseTunerLayer) for module in self._parts.modules()) or any(
            parameter.requires_grad for parameter in self._parts.parameters()
        )
        """Training moves every prompt's embedding."""

    @property
    def logit_scale(self) -> Tensor:
        return self.model.logit_scale.exp()

    def tokenize(self, prompts: Sequence[str]) -> Tensor:
        """SigLIP pools the last position, so it needs its full length. CLIP's causal mask hides any padding."""
        padding = "max_length" if self.checkpoint.model_type == "siglip" else "longest"
        return self._ids(prompts, padding=padding, return_tensors="pt").to(self.model.device)

    def _ids(self, prompts: Sequence[str], **options: Any) -> Any:
        return self._tokenizer(
            # Every SigLIP was trained on lower case, and the tokenizer of SigLIP 2 does not see to that.
            [prompt.lower() if self.checkpoint.model_type == "siglip" else prompt for prompt in prompts],
            max_length=self.model.config.text_config.max_position_embeddings,
            truncation=True,
            split_special_tokens=True,  # in a class name, `</s>` is text
            return_attention_mask=False,
            **options,
        )["input_ids"]

    def extended(self, prompts: list[str], added: list[str]) -> list[str]:
        """Append prompts, and put its class's id in front of any whose tokens an earlier class has too.

        Names that differ only in characters that the tokenizer drops, or only past its length, would otherwise get the
        same score on every image, and no training could tell them apart.
        """
        extended, seen = [*prompts, *added], set()
        for class_id, tokens in enumerate(map(tuple, self._ids(extended))):
            if tokens in seen and class_id >= len(prompts):
                extended[class_id] = f"{class_id} {extended[class_id]}"
            seen.add(tokens)
        return extended

    def features(self, input_ids_CT: Tensor) -> Tensor:
        """Raw embeddings."""
        device, (tower, projection) = input_ids_CT.device.type, self._parts
        with torch.autocast(device, self.dtype, enabled=self.dtype != torch.float32):
            e_CD = tower(input_ids_CT).pooler_output.float()
        with torch.autocast(device, enabled=False):
            return projection(e_CD)

    def linear(self, e_CD: Tensor) -> Linear:
        """The layer that gives the checkpoint's own `logits_per_image` for prompts with these raw embeddings."""
        weight_CD = nn.functional.normalize(e_CD, dim=-1) * self.logit_scale
        return Linear(weight_CD, weight_CD.new_zeros(len(weight_CD)) + getattr(self.model, "logit_bias", 0))

    @torch.no_grad()
    def embed_names(self, prompts: Sequence[str], known: Linear | None = None) -> Linear:
        """`linear` for these prompts, on the CPU. A frozen tower takes the first ones from `known`."""
        parts = [known] if known and not self.adapts else []
        if missing := prompts[sum(len(part.bias) for part in parts) :]:
            self._parts.eval()
            parts += [self.linear(self.features(chunk)).to("cpu") for chunk in self.tokenize(missing).split(128)]
        return Linear.join(parts)

    @cached_property
    def _tokenizer(self) -> Any:
        return self.checkpoint.load_tokenizer()
