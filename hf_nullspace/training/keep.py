"""Batches of what a model should go on doing, and of its task, for a rule to measure it on."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import torch
from accelerate.data_loader import IterableDatasetShard
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, IterableDataset
from transformers import TrainingArguments

from hf_nullspace.errors import require
from hf_nullspace.runtime.distributed import own_share, rank, world_size

_GENERATED, _GENERATED_TOKENS = 64, 64
_TEXT_TOKENS = 512

Collate = Callable[[list[Any]], Any]


def require_keepable(keep: Any) -> None:
    has_rows = (isinstance(keep, Iterable) or hasattr(keep, "__getitem__")) and not isinstance(keep, Mapping)
    require(not isinstance(keep, Sized) or len(keep), "keep is empty.")
    require(
        keep == "generated" if isinstance(keep, str) else keep is None or has_rows,
        'keep takes "generated", or one dataset (not its name, nor a dictionary of splits).',
    )


def sampled_batches(args: TrainingArguments, loader: Any, samples: int | None) -> Iterator[Any]:
    """Of the training set. The loader itself would repeat rows to even out the processes, and may be in use."""
    return _batches(args, _whole(loader.dataset), loader.collate_fn, samples)


def kept_batches(args: TrainingArguments, loader: Any, keep: Any, tokenizer: Any, samples: int | None) -> Iterator[Any]:
    row = next(iter(_whole(loader.dataset)))
    columns = list(row) if isinstance(row, Mapping) else []
    return _batches(args, keep, lambda rows: _kept_batch(rows, loader.collate_fn, columns, tokenizer), samples)


def _whole(dataset: Any) -> Any:
    return dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset


def _batches(args: TrainingArguments, dataset: Any, collate: Collate, samples: int | None) -> Iterator[Any]:
    """This process's share of a seeded sample, which is the same for any number of them. A stream gives its start."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        rows: Iterator[Any] = islice(dataset, rank(), samples, world_size())
    else:
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(args.seed))[:samples]
        rows = (dataset[row] for row in own_share(order.tolist()))
    return map(collate, BatchSampler(rows, args.per_device_train_batch_size, drop_last=False))


def generated(model: Any, size: int) -> list[dict[str, Tensor]]:
    """A causal language model's continuations of one random token each, drawn from its own distribution."""
    causal = hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder
    require(causal, 'keep="generated" needs a causal language model. Give keep a dataset instead.')
    config = model.config.get_text_config()
    count = min(_GENERATED_TOKENS, getattr(config, "max_position_embeddings", _GENERATED_TOKENS)) - 1
    plain = {"do_sample": True, "num_beams": 1, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    torch.manual_seed(int(torch.randint(2**31, ())) + rank())
    starts = torch.randint(config.vocab_size, (max(_GENERATED // world_size(), 1), 1)).to(model.device)
    lengths = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0, "use_cache": True}
    rows = list(model.generate(input_ids=starts, attention_mask=torch.ones_like(starts), **plain, **lengths))
    return [_padded(rows[start : start + size]) for start in range(0, len(rows), size)]


def _kept_batch(rows: list[Any], collate: Collate, columns: list[str], tokenizer: Any) -> Any:
    """Rows like the training set's go through its collator, and text goes through the tokenizer.

    Args:
        columns: The keys of a training row, if it has any.
    """
    first = {"text": rows[0]} if isinstance(rows[0], str) else rows[0]
    if not isinstance(first, Mapping):
        return collate(rows)
    if first.keys() & {"text", "messages", "prompt"} and not first.keys() & set(columns) - {"labels", "label"}:
        require(tokenizer is not None, "keep has text. Tokenize it, or give the trainer a processing_class.")
        return _padded([_tokens(row, getattr(tokenizer, "tokenizer", tokenizer)) for row in rows])
    require(first.keys() & set(columns), f"keep needs text, or the training set's columns: {', '.join(columns)}.")
    return collate([{key: row[key] for key in columns if key in row} for row in rows])


def _tokens(row: Any, tokenizer: Any) -> Tensor:
    if not isinstance(row, str):
        parts = [row[key] for key in ("prompt", "completion") if key in row]
        row = row.get("text") or row.get("messages") or (parts[0] + parts[1] if len(parts) > 1 else [*parts, ""][0])
    text = row if isinstance(row, str) else tokenizer.apply_chat_template(row, tokenize=False)
    length = min(_TEXT_TOKENS, tokenizer.model_max_length)
    ids = tokenizer.encode(text, add_special_tokens=text is row, truncation=True, max_length=length)
    return torch.tensor(ids, dtype=torch.long)


def _padded(rows: list[Tensor]) -> dict[str, Tensor]:
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    return {"input_ids": pad_sequence(rows, batch_first=True), "attention_mask": mask}


def own_loss(model: nn.Module, batch: Any, needs_labels: bool) -> Tensor:
    """The model's loss. Without labels, that of the next token, or else the output's part along a random direction."""
    require(isinstance(batch, Mapping), "A batch must be a dictionary of the model's arguments.")
    taken = inspect.signature(model.forward).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in taken.values()):
        batch = {key: value for key, value in batch.items() if key in taken}  # the rest is for a subclass's own loss
    if batch.keys() == {"input_ids", "attention_mask"} and getattr(model, "can_generate", bool)():
        batch = {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}
    output = model(**batch)
    if isinstance(output, Mapping):
        output = [output["loss"]] if output.get("loss") is not None else [t for t in output.values() if t is not None]
    first = output if isinstance(output, Tensor) else output[0]
    if first.ndim == 0:
        return first
    require(not needs_labels, "This method needs the model to return its loss. Give it labels, or use nullspace_lora.")
    return (first * torch.randn_like(first)).sum()
