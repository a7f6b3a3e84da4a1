"""Training and evaluation beside the stock libraries, on the same images, adapters, prompts and batch size.

The package's steps are those of `learn` on a second task, which DMNSP projects. The baselines project nothing. Each
measurement has a process of its own, and the contenders take turns.
"""

import random
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from peft import get_peft_model
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer, TrainingArguments, pipeline

from benchmarks.common import DEVICE, TIMED, Row, StepClock, in_own_process, load_tasks, now
from hf_nullspace import ContinualClassifier, NullSpaceAdapterConfig
from hf_nullspace.backbones.checkpoint import Checkpoint
from hf_nullspace.experiment.results import peak_memory_bytes
from hf_nullspace.runtime.precision import has_fast_bf16

WARM_UP_STEPS = 2
Rates = dict[str, float]


def time_evaluation(predict: Callable[[Dataset], object], task: Dataset, options: Namespace) -> float:
    # With compilation the warm-up meets every batch shape, so that nothing compiles on the clock.
    predict(task if options.compile else task.select(range(options.batch_size)))
    start = now()
    predict(task)
    return len(task) / (now() - start)


def run_package(task: Dataset, options: Namespace, bf16: bool, predicting: bool = True) -> Rates:
    classifier = ContinualClassifier.from_base(
        options.model_name_or_path,
        "dmnsp",
        {"samples": 2},
        bf16=bf16,
        per_device_train_batch_size=options.batch_size,
        torch_compile=options.compile,
        disable_tqdm=True,
    )
    classifier.learn(task, max_steps=1, per_device_train_batch_size=2, **TIMED)
    clock = StepClock(WARM_UP_STEPS)
    classifier.learn(task, num_train_epochs=1, callbacks=[clock], **TIMED)
    rate = time_evaluation(lambda data: classifier.predict(data["image"]), task, options) if predicting else 0
    return {"train": options.batch_size / clock.seconds(), "eval": rate}


class StockModel(nn.Module):
    def __init__(self, checkpoint: Checkpoint, names: list[str]) -> None:
        super().__init__()
        self.clip = get_peft_model(checkpoint.load_model(), NullSpaceAdapterConfig()).to(DEVICE)
        length = self.clip.config.text_config.max_position_embeddings
        prompts = [f"a bad photo of a {name}." for name in names]
        tokens = checkpoint.load_tokenizer()(prompts, padding="max_length", max_length=length, return_tensors="pt")
        self.input_ids = tokens["input_ids"].to(DEVICE)
        with torch.no_grad():
            self.fixed_text = self.embed_text()

    def embed_text(self) -> Tensor:
        return nn.functional.normalize(self.clip.get_text_features(self.input_ids).pooler_output, dim=-1)

    def forward(self, pixel_values: Tensor, labels: Tensor) -> dict[str, Tensor]:
        images = nn.functional.normalize(self.clip.get_image_features(pixel_values).pooler_output, dim=-1)
        text = self.embed_text() if self.training else self.fixed_text
        logits = images @ text.T * self.clip.logit_scale.exp()
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def collate(processor: Any, crop: bool, rows: list[dict[str, Any]]) -> dict[str, Tensor]:
    def preprocess(image: Any) -> Tensor:
        if crop:
            width, height = (round(side * random.uniform(0.95, 1)) for side in image.size)
            left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
            image = image.crop((left, top, left + width, top + height))
        return processor(image.convert("RGB"), return_tensors="pt")["pixel_values"]

    pixel_values = torch.cat([preprocess(row["image"]) for row in rows])
    return {"pixel_values": pixel_values, "labels": torch.tensor([row["label"] for row in rows])}


def run_baseline(task: Dataset, options: Namespace, bf16: bool, predicting: bool = True) -> Rates:
    checkpoint = Checkpoint.find(options.model_name_or_path)
    model = StockModel(checkpoint, task.features["label"].names)
    processor, clock = checkpoint.load_image_processor(), StepClock(WARM_UP_STEPS)

    def batches(data: Any, crop: bool) -> Any:
        collator = partial(collate, processor, crop)
        for batch in DataLoader(data, options.batch_size, collate_fn=collator, num_workers=options.workers):
            yield {key: tensor.to(DEVICE) for key, tensor in batch.items()}

    if bf16:
        with TemporaryDirectory() as scratch:
            args = TrainingArguments(
                scratch,
                per_device_train_batch_size=options.batch_size,
                num_train_epochs=1,
                max_grad_norm=0,
                bf16=True,
                use_cpu=DEVICE.type == "cpu",
                dataloader_num_workers=options.workers,
                remove_unused_columns=False,
                save_strategy="no",
                disable_tqdm=True,
            )
            trainer = Trainer(model, args, partial(collate, processor, True), task, callbacks=[clock])
            trainer.remove_callback(PrinterCallback)
            trainer.train()  # which leaves autocast on the model, for the evaluation too
    else:
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0)
        model.train()
        for batch in batches(task, crop=True):
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            clock.on_step_end()

    @torch.no_grad()
    def predict(data: Dataset) -> list[Tensor]:
        return [model.eval()(**batch)["logits"].argmax(1).cpu() for batch in batches(data, crop=False)]

    rate = time_evaluation(predict, task, options) if predicting else 0
    return {"train": options.batch_size / clock.seconds(), "eval": rate}


def run_pipeline(task: Dataset, options: Namespace) -> Rates:
    """Its head is random, which costs the same."""
    classify = pipeline("image-classification", options.model_name_or_path)
    return {"eval": time_evaluation(lambda data: classify(data["image"][:]), task, options)}


def measure(contender: Callable[[Dataset, Namespace], Rates], options: Namespace) -> Rates:
    (task,) = load_tasks(options, 1, 10, (WARM_UP_STEPS + options.steps) * options.batch_size)
    return contender(task, options) | {"peak": peak_memory_bytes(DEVICE) / 1e9}


def medians(options: Namespace, *contenders: Callable[[Dataset, Namespace], Rates]) -> Iterator[Rates]:
    rounds = [[in_own_process(measure, contender, options) for contender in contenders] for _ in range(options.rounds)]
    for own in zip(*rounds, strict=True):
        yield {key: statistics.median(rates[key] for rates in own) for key in own[0]}


def dmnsp_step(options: Namespace) -> Iterator[Row]:
    """The first row of `steps` alone."""
    bf16 = has_fast_bf16(DEVICE)
    ours, stock = medians(options, *(partial(run, bf16=bf16, predicting=False) for run in (run_package, run_baseline)))
    work = f"Training under `dmnsp` in {'bf16' if bf16 else 'float32'}"
    yield Row(work, "images/s", ours["train"], "stock PEFT", stock["train"], "2 times with bf16")


def steps(options: Namespace) -> Iterator[Row]:
    """In bf16 where the hardware has it, and in float32, where the baseline is a plain loop like DMNSP's code."""
    (piped,) = medians(options, run_pipeline)
    for bf16 in sorted({has_fast_bf16(DEVICE), False}, reverse=True):
        ours, stock = medians(options, partial(run_package, bf16=bf16), partial(run_baseline, bf16=bf16))
        kind = "bf16" if bf16 else "float32"
        yield Row(f"Training in {kind}", "images/s", ours["train"], "stock PEFT", stock["train"])
        yield Row(f"Training in {kind}, peak memory", "GB", ours["peak"], "stock PEFT", stock["peak"])
        yield Row(f"Predicting in {kind}", "images/s", ours["eval"], "stock PEFT", stock["eval"])
        yield Row(f"Predicting in {kind}", "images/s", ours["eval"], "`pipeline`", piped["eval"])
