"""Classifying images by their similarity to the prompts of the classes."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from hf_nullspace.models.encoder import Encoder
from hf_nullspace.models.head import Head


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


def prompt_head(encoder: Encoder, input_ids_CT: Tensor) -> Head:
    """The head that gives the checkpoint's own `logits_per_image` for these prompts."""
    return text_head(encoder, encoder.text_features(input_ids_CT))


def text_head(encoder: Encoder, e_CD: Tensor) -> Head:
    """That head, from the prompts' raw embeddings."""
    weight_CD = torch.nn.functional.normalize(e_CD, dim=-1) * encoder.base.logit_scale.exp()
    return Head(weight_CD, weight_CD.new_zeros(len(weight_CD)) + getattr(encoder.base, "logit_bias", 0))


@torch.no_grad()
def fixed_prompt_head(encoder: Encoder, input_ids_CT: Tensor) -> Head:
    """`prompt_head` without dropout or gradients, in bounded memory."""
    encoder.eval()
    return Head.join([prompt_head(encoder, chunk) for chunk in input_ids_CT.split(128)])
