"""Tiny language models, and tasks of a few tokens for them."""

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(2, 40))]


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=40, max_position_embeddings=16, initializer_range=0.1, **sizes))


def tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def with_lora(model, **options):
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(**{"r": 8, "target_modules": "all-linear"} | options))


def task(number):
    """Four pairs of tokens, each with an answer."""
    rows = [[2 + 8 * number + row, 6 + 8 * number + row, 39 - 4 * number - row] for row in range(4)]
    return [{"input_ids": ids, "labels": [-100, -100, ids[-1]]} for ids in rows]


def batch(rows):
    return {key: torch.tensor([row[key] for row in rows]) for key in rows[0]}


@torch.no_grad()
def loss_on(model, number):
    return float(model(**batch(task(number))).loss)
