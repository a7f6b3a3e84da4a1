"""Classifying images by their similarity to the prompts of the classes."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_nullspace.models.encoder import DualEncoder


class Head(NamedTuple):
    """One linear layer on unit image embeddings, in float32."""

    weight: Tensor
    bias: Tensor

    def __call__(self, images_BD: Tensor) -> Tensor:
        with torch.autocast(images_BD.device.type, enabled=False):
            return nn.functional.linear(images_BD, self.weight, self.bias)

    @staticmethod
    def join(heads: "list[Head]") -> "Head":
        return Head(torch.cat([head.weight for head in heads]), torch.cat([head.bias for head in heads]))


def class_prompt(template: str, name: str) -> str:
    """Put a name into the template, as words: `001.Black_footed_Albatross` becomes `Black footed Albatross`."""
    return template.replace("{}", re.sub(r"^\d+\.(?=\D)", "", name).replace("_", " ").strip())


def extend_prompts(prompts: list[str], added: list[str], tokenize: Callable[[list[str]], Tensor]) -> list[str]:
    """Append prompts, and put its class's id in front of any whose tokens an earlier class has too.

    Names that differ only in characters that the tokenizer drops, or only past its length, would otherwise get the
    same score on every image, and no training could tell them apart.
    """
    extended, seen = [*prompts, *added], set()
    for class_id, tokens in enumerate(map(tuple, tokenize(extended).tolist())):
        if tokens in seen and class_id >= len(prompts):
            extended[class_id] = f"{class_id} {extended[class_id]}"
        seen.add(tokens)
    return extended


def prompt_head(encoder: DualEncoder, input_ids_CT: Tensor) -> Head:
    """The head that gives the checkpoint's own `logits_per_image` for these prompts."""
    weight_CD = encoder.embed_text(input_ids_CT) * encoder.base.logit_scale.exp()
    return Head(weight_CD, weight_CD.new_zeros(len(weight_CD)) + getattr(encoder.base, "logit_bias", 0))


@torch.no_grad()
def fixed_prompt_head(encoder: DualEncoder, input_ids_CT: Tensor) -> Head:
    """`prompt_head` without dropout or gradients, in bounded memory."""
    encoder.eval()
    return Head.join([prompt_head(encoder, chunk) for chunk in input_ids_CT.split(128)])


class TaskModel(nn.Module):
    """What one task trains: the cross-entropy of the scaled similarities to a fixed list of prompts.

    All of the computation is inside `forward`, where mixed precision and gradient averaging expect it.
    """

    def __init__(self, encoder: DualEncoder, input_ids_CT: Tensor) -> None:
        super().__init__()
        self.encoder, self.input_ids_CT = encoder, input_ids_CT
        self.config = encoder.base.config
        self.fixed_head = None if encoder.adapts_text else fixed_prompt_head(encoder, input_ids_CT)

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        images_BD = self.encoder.embed_images(pixel_values)
        logits = (self.fixed_head or prompt_head(self.encoder, self.input_ids_CT))(images_BD)
        if labels is None:
            return {"logits": logits}
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

    def activation_checkpointing_enable(self, **options: Any) -> None:
        self.encoder.base.activation_checkpointing_enable(**options)
