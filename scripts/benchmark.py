"""Time training and evaluation beside two baselines, on the same images, adapters, prompts and batch size.

- `float32`: a plain loop in float32 that preprocesses image by image, as the DMNSP authors' code does.
- `stock_bf16`: the same model and data loading under `Trainer` with `bf16=True`.
- `hf_nullspace`: `learn` on a second task, so that its steps are projected, and `predict`.

The baselines project nothing. Each measurement has a process of its own, and the contenders take turns.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
from datasets import Dataset
from peft import get_peft_model
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from hf_nullspace import ContinualClassifier, NullSpaceAdapterConfig, split_tasks
from hf_nullspace.catalog import DEFAULT_CHECKPOINT
from hf_nullspace.data.columns import find_image_column, find_label_column
from hf_nullspace.data.sources import load_source
from hf_nullspace.experiment.results import environment, peak_memory_bytes
from hf_nullspace.models.checkpoint import Checkpoint
from hf_nullspace.reporting.tables import format_table

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WARM_UP_STEPS = 2
NUM_CLASSES = 10


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return perf_counter()


class StepClock(TrainerCallback):
    """Times the steps after the warm-up, with their data loading."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.steps = options, 0

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.steps += 1
        if self.steps == WARM_UP_STEPS:
            self.start = now()
        if self.steps == WARM_UP_STEPS + self.options.steps:
            self.images_per_second = self.options.steps * self.options.batch_size / (now() - self.start)


def load_task(options: argparse.Namespace) -> Dataset:
    """Enough images of ten classes for all steps, in the columns `image` and `label`."""
    train = load_source(options.dataset_name)["train"]
    label, image = find_label_column(train.features, options.label_column), find_image_column(train.features)
    task = split_tasks({"train": train}, 1, max_classes=NUM_CLASSES, label_column=label)[0]["train"].shuffle(0)
    count = (WARM_UP_STEPS + options.steps) * options.batch_size
    task = task.select_columns([image, label]).select([row % len(task) for row in range(count)])
    return task.rename_columns({old: new for old, new in {image: "image", label: "label"}.items() if old != new})


def time_evaluation(predict: Callable[[Dataset], object], task: Dataset, options: argparse.Namespace) -> float:
    # With compilation the warm-up meets every batch shape, so that nothing compiles on the clock.
    predict(task if options.compile else task.select(range(options.batch_size)))
    start = now()
    predict(task)
    return len(task) / (now() - start)


def run_package(task: Dataset, options: argparse.Namespace) -> tuple[float, float]:
    classifier = ContinualClassifier.from_base(
        options.model_name_or_path,
        options.method,
        {"samples": options.batch_size},
        adapter_towers=options.towers,
        per_device_train_batch_size=options.batch_size,
        torch_compile=options.compile,
        disable_tqdm=True,
    )
    classifier.learn(task, max_steps=1, assess=False)
    clock = StepClock(options)
    classifier.learn(task, num_train_epochs=1, callbacks=[clock], assess=False)
    return clock.images_per_second, time_evaluation(lambda data: classifier.predict(data["image"]), task, options)


class StockModel(nn.Module):
    def __init__(self, checkpoint: Checkpoint, names: list[str], towers: list[str]) -> None:
        super().__init__()
        self.clip = get_peft_model(checkpoint.load_model(), NullSpaceAdapterConfig(towers=towers)).to(DEVICE)
        length = self.clip.config.text_config.max_position_embeddings
        prompts = [f"a bad photo of a {name}." for name in names]
        tokens = checkpoint.load_tokenizer()(prompts, padding="max_length", max_length=length, return_tensors="pt")
        self.input_ids, self.adapts_text = tokens["input_ids"].to(DEVICE), "text" in towers
        with torch.no_grad():
            self.fixed_text = self.embed_text()

    def embed_text(self) -> Tensor:
        return nn.functional.normalize(self.clip.get_text_features(self.input_ids).pooler_output, dim=-1)

    def forward(self, pixel_values: Tensor, labels: Tensor) -> dict[str, Tensor]:
        images = nn.functional.normalize(self.clip.get_image_features(pixel_values).pooler_output, dim=-1)
        text = self.embed_text() if self.training and self.adapts_text else self.fixed_text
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


def run_baseline(task: Dataset, options: argparse.Namespace, bf16: bool) -> tuple[float, float]:
    checkpoint = Checkpoint.find(options.model_name_or_path)
    model = StockModel(checkpoint, task.features["label"].names, options.towers)
    processor, clock = checkpoint.load_image_processor(), StepClock(options)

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

    return clock.images_per_second, time_evaluation(predict, task, options)


CONTENDERS: dict[str, Callable[[Dataset, argparse.Namespace], tuple[float, float]]] = {
    "float32": partial(run_baseline, bf16=False),
    "stock_bf16": partial(run_baseline, bf16=True),
    "hf_nullspace": run_package,
}


def measure(name: str, options: argparse.Namespace) -> dict[str, float]:
    train, evaluate = CONTENDERS[name](load_task(options), options)
    return {"train": train, "eval": evaluate, "peak_gb": peak_memory_bytes(DEVICE) / 1e9}


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model_name_or_path", default=DEFAULT_CHECKPOINT)
    parser.add_argument("--dataset_name", default="digits")
    parser.add_argument("--label_column")
    parser.add_argument("--method", default="dmnsp", choices=["dmnsp", "gpcns"])
    parser.add_argument("--towers", nargs="+", default=["vision", "text"], choices=["vision", "text"])
    parser.add_argument("--batch_size", type=int, default=128 if on_gpu else 16)
    parser.add_argument("--steps", type=int, default=30 if on_gpu else 3, help="timed steps, after two of warm-up")
    parser.add_argument("--rounds", type=int, default=3, help="the table has the medians")
    parser.add_argument("--workers", type=int, default=8 if on_gpu else 0, help="loader processes of the baselines")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=on_gpu, help="the package only")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in CONTENDERS}
    for _ in range(options.rounds):
        for name, measurements in rounds.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                measurements.append(process.submit(measure, name, options).result())
            print(name, measurements[-1], file=sys.stderr)

    if options.json:
        print(json.dumps({"options": vars(options), "environment": environment(DEVICE), "rounds": rounds}, indent=2))
        return
    medians = {name: {key: statistics.median(m[key] for m in ms) for key in ms[0]} for name, ms in rounds.items()}
    base = medians["float32"]
    rows: list[list[Any]] = [["Images/s", "Training", "x float32", "Evaluation", "x float32", "Peak GB"]]
    for name, m in medians.items():
        rows.append([name, m["train"], m["train"] / base["train"], m["eval"], m["eval"] / base["eval"], m["peak_gb"]])
    print(format_table(rows), environment(DEVICE), sep="\n\n")


if __name__ == "__main__":
    main()
