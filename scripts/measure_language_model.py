"""Teach a language model to name Banking77 intents, and measure what it forgets. docs/peft.md has the figures.

A run is METHOD:RATE or METHOD:RATE:TASKS, where METHOD is lora, osf, nullspace or nullspace_continued. Between tasks
the LoRA is merged and a fresh one begins, except in the last of those. Results are added to the JSON file,
and a run that it holds already is skipped.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
from peft import LoraConfig, OSFConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

import hf_nullspace
from hf_nullspace.experiment.results import environment
from hf_nullspace.runtime.precision import has_fast_bf16

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BF16 = has_fast_bf16(DEVICE)
DTYPE = torch.bfloat16 if BF16 else torch.float32
# Each task's prompt, up to its answer, in the model's own chat format, without a system message.
_TURN = "<|im_start|>user\n{}: {{}}<|im_end|>\n<|im_start|>assistant\n"
PROMPTS = [_TURN.format(request) for request in ("Intent", "Email topic", "Ticket queue")]
Rows = list[dict[str, list[int]]]


class Study:
    def __init__(self, folder: Path, splits: list[str]) -> None:
        self.tokenizer, self.splits = AutoTokenizer.from_pretrained(MODEL), splits
        self.collate = DataCollatorForSeq2Seq(self.tokenizer)
        train, test = (pd.read_csv(folder / f"banking77_{split}.csv") for split in ("train", "test"))
        train = train.sample(frac=1, random_state=0)
        place = train.groupby("category").cumcount()
        parts = {"train": train[place < 40], "valid": train[(place >= 40) & (place < 55)], "test": test}
        names = sorted(set(train.category))
        self.tasks = [
            {
                split: self.rows(part[part.category.isin(names[2 * t :: 6][:12])], prompt)
                for split, part in parts.items()
            }
            for t, prompt in enumerate(PROMPTS)
        ]
        self.passages = {split: self.spread(folder / f"wikitext2_{split}.txt") for split in self.splits}

    def rows(self, table: pd.DataFrame, prompt: str) -> Rows:
        rows = []
        for text, name in zip(table.text, table.category, strict=True):
            question = self.tokenizer.encode(prompt.format(text.strip()))
            name = name.replace("_", " ").lower()
            answer = [*self.tokenizer.encode(name), self.tokenizer.eos_token_id]
            rows.append({"input_ids": question + answer, "labels": [-100] * len(question) + answer})
        return rows

    def spread(self, path: Path) -> torch.Tensor:
        """16 passages of 128 tokens, from all over a text."""
        text = path.read_text(encoding="utf-8")
        starts = range(0, len(text) - len(text) // 16 + 1, len(text) // 16)
        return torch.tensor([self.tokenizer.encode(text[start : start + 1500])[:128] for start in starts])

    @torch.no_grad()
    def accuracy(self, model: Any, rows: Rows) -> float:
        """The share of sentences after which greedy decoding, over all tokens, writes the exact name and stops."""
        rows, right = sorted(rows, key=lambda row: len(row["labels"])), 0
        for start in range(0, len(rows), 32):
            batch = self.collate(rows[start : start + 32]).to(model.device)
            wanted = batch.pop("labels")[:, 1:]
            with torch.autocast(model.device.type, torch.bfloat16, enabled=BF16):
                states = model.eval().get_decoder()(**batch, use_cache=False).last_hidden_state[:, :-1]
            written = wanted.clone()
            written[wanted >= 0] = model.lm_head(states[wanted >= 0].to(DTYPE)).argmax(-1)
            right += int((written == wanted).all(1).sum())
        return round(100 * right / len(rows), 1)

    @torch.no_grad()
    def text_loss(self, model: Any, split: str) -> float:
        parts = self.passages[split].to(model.device).split(4)
        return round(statistics.mean(float(model.eval()(input_ids=ids, labels=ids).loss) for ids in parts), 4)

    def train(self, model: Any, task: int, rate: float, callbacks: list[Any]) -> float:
        """Returns the mean processor time of a step after the first. All runs have the same batches."""
        clock = StepClock()
        with TemporaryDirectory() as folder:
            settings: dict[str, Any] = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
            settings |= {"use_cpu": DEVICE.type == "cpu", "bf16": BF16, "warmup_steps": 0.1}
            settings |= {"train_sampling_strategy": "group_by_length"}
            args = TrainingArguments(folder, learning_rate=rate, max_steps=60, **settings)
            trainer = Trainer(model, args, self.collate, self.tasks[task]["train"], callbacks=[*callbacks, clock])
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        return round(statistics.mean(clock.seconds[1:]), 4)

    def run(self, method: str, rate: float, tasks: int = 1) -> dict[str, Any]:
        model, start, result = base_model(method), time.process_time(), {}
        for task in range(tasks):
            if not task or method != "nullspace_continued":
                model = adapted(model.merge_and_unload() if task else model, method)
            keep, protects = None if task else "generated", method.startswith("nullspace")
            callbacks = [hf_nullspace.NullSpaceCallback(keep=keep)] if protects else []
            seconds = self.train(model, task, rate, callbacks)
            if method == "osf":  # its layers would rebuild their weights for every batch
                model = model.merge_and_unload().to(DTYPE)
            if task in (0, tasks - 1):
                result[f"after {task + 1}"] = self.scores(model, task + 1) | {"step_seconds": seconds}
                print(f"{method}, after task {task + 1}:", result[f"after {task + 1}"], flush=True)
        return result | {"seconds": round(time.process_time() - start)}

    def scores(self, model: Any, tasks: int) -> dict[str, Any]:
        return {
            split: {
                "accuracy": [self.accuracy(model, task[split]) for task in self.tasks[:tasks]],
                "text_loss": self.text_loss(model, split),
            }
            for split in self.splits
        }


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start = time.process_time()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(time.process_time() - self.start)


def base_model(method: str) -> Any:
    """OSF trains in the type of the base weights, and bf16 would round its steps away. A LoRA is always float32."""
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32 if method == "osf" else DTYPE)


def adapted(model: Any, method: str) -> Any:
    set_seed(0)
    lora = LoraConfig(r=16, lora_alpha=16, target_modules="all-linear")
    return get_peft_model(model, OSFConfig() if method == "osf" else lora)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has banking77_{train,test}.csv and wikitext2_{valid,test}.txt")
    parser.add_argument("output", type=Path)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--splits", nargs="+", choices=["valid", "test"], default=["valid", "test"])
    options = parser.parse_args()

    study, path = Study(options.data, options.splits), options.output
    results = json.loads(path.read_text()) if path.exists() else {}
    results["environment"] = environment(DEVICE) | {"bf16": BF16}
    for name in ("untrained", *options.runs):
        if name not in results:
            method, *numbers = name.split(":")
            results[name] = (
                study.run(method, *map(json.loads, numbers)) if numbers else study.scores(base_model(method), 0)
            )
            path.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
