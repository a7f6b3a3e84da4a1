"""How `learn` grows with ten times the classes, images or tasks, on a backbone so small that all else shows."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import SiglipConfig, SiglipImageProcessorPil, SiglipModel

from benchmarks.common import DEVICE, Row, in_own_process, now
from hf_nullspace import ContinualClassifier
from hf_nullspace.backbones.checkpoint import Checkpoint
from hf_nullspace.experiment.results import peak_memory_bytes
from hf_nullspace.registry import DEFAULT_METHOD

# Enough for the default method to train its adapters.
_TASK_IMAGES = 250


@contextmanager
def tiny_backbone(options: Namespace) -> Iterator[Path]:
    tokenizer = Checkpoint.find(options.model_name_or_path).load_tokenizer()
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    text = tower | {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": None}
    torch.manual_seed(0)
    model = SiglipModel(SiglipConfig(text_config=text, vision_config=tower | {"image_size": 32, "patch_size": 8}))
    model.logit_scale.data.fill_(3)
    with TemporaryDirectory() as folder:
        for part in (model, tokenizer, SiglipImageProcessorPil(size={"height": 32, "width": 32})):
            part.save_pretrained(folder)
        yield Path(folder)


def write_classes(folder: Path, classes: range, images: int, seed: int = 0) -> Path:
    """A class is four patches of colour under noise."""
    for index in classes:
        look = np.random.default_rng(index).uniform(0, 255, (2, 2, 3)).repeat(16, 0).repeat(16, 1)
        (folder / f"class {index}").mkdir(parents=True)
        for number, noise in enumerate(np.random.default_rng([seed, index]).normal(0, 40, (images, 32, 32, 3))):
            Image.fromarray((look + noise).clip(0, 255).astype(np.uint8)).save(folder / f"class {index}/{number}.jpg")
    return folder


def learn(base: Path, method: str, classes: int, images: int, tasks: int, **settings: Any) -> list[dict[str, float]]:
    """After each task: the time per image and the peak memory so far, the task's accuracy, and the weights' change."""
    with TemporaryDirectory() as scratch:
        root, seconds, records = Path(scratch), 0.0, []
        warm_up = ContinualClassifier.from_base(base, method, max_steps=1, disable_tqdm=True)
        warm_up.learn(write_classes(root / "warm-up", range(2), _TASK_IMAGES // 2))
        classifier = ContinualClassifier.from_base(base, method, disable_tqdm=True, **settings)
        for task in range(tasks):
            own = range(task * classes, (task + 1) * classes)
            folder, before = write_classes(root / str(task), own, images // classes), classifier.state.weights
            start = now()
            report = classifier.learn(folder)
            classifier.save_pretrained(root / "model")
            seconds += now() - start
            change = [tensor - before[name] for name, tensor in classifier.state.weights.items() if "vision" in name]
            records.append(
                {
                    "ms an image": 1000 * seconds / (images * (task + 1)),
                    "MB at the peak": peak_memory_bytes(DEVICE) / 1e6,
                    "% right": (report.accuracy or {}).get("accuracy", 0),
                    "norm of the update": float(torch.nn.utils.get_total_norm(change)),
                }
            )
        return records


def seconds_to_add_a_class(base: Path, classes: int) -> float:
    """From the saved model to the saved model: the median of three classes of ten images."""
    with TemporaryDirectory() as scratch:
        root, times = Path(scratch), []
        # The first task trains no adapter, to save time. Nor would ten images.
        classifier = ContinualClassifier.from_base(base, method_args={"min_images": 10**6}, disable_tqdm=True)
        classifier.learn(write_classes(root / "first", range(classes), 2), assess=False)
        classifier.save_pretrained(root / "model")
        for index in range(classes, classes + 3):
            folder, start = write_classes(root / str(index), range(index, index + 1), 10), now()
            classifier = ContinualClassifier.from_pretrained(root / "model")
            classifier.learn(folder)
            classifier.save_pretrained(root / "model")
            times.append(now() - start)
        return median(times)


def one_more_class(options: Namespace) -> Iterator[Row]:
    few = max(round(1000 * options.scale), 2)
    with tiny_backbone(options) as base:
        small, large = (seconds_to_add_a_class(base, classes) for classes in (few, 10 * few))
    yield Row(f"One class added to {10 * few:,}", "s", large, f"to {few:,}", small, "at most 3 times")


def memory(options: Namespace) -> Iterator[Row]:
    """The default `learn`, with its training cut short."""
    classes, few = (max(round(count * options.scale), 2) for count in (100, 5000))
    with tiny_backbone(options) as base:
        small, large = (
            in_own_process(partial(learn, max_steps=10), base, DEFAULT_METHOD, classes, images, 1)[0]
            for images in (few, 10 * few)
        )
    added, pixels = large["MB at the peak"] - small["MB at the peak"], 9 * few * 32 * 32 * 3 / 1e6
    work = f"Peak memory added from {few:,} to {10 * few:,} images"
    yield Row(work, "MB", added, "their pixels", pixels, "at most 1.5 times")


def growth(options: Namespace) -> Iterator[Row]:
    classes, images, tasks = (max(round(count * options.scale), 2) for count in (100, 5000, 10))

    def rows(work: str, large: dict[str, float], baseline: str, small: dict[str, float]) -> Iterator[Row]:
        return (Row(work, unit, large[unit], baseline, small[unit]) for unit in ("ms an image", "MB at the peak"))

    with tiny_backbone(options) as base:
        small, many_classes, many_images = (
            in_own_process(learn, base, DEFAULT_METHOD, *sizes, 1)[0]
            for sizes in [(classes, images), (10 * classes, images), (classes, 10 * images)]
        )
        yield from rows(f"`learn`, {10 * classes:,} classes", many_classes, f"{classes:,} classes", small)
        yield from rows(f"`learn`, {10 * images:,} images", many_images, f"{images:,} images", small)
        for method in (DEFAULT_METHOD, "dmnsp"):
            records = in_own_process(learn, base, method, 2, _TASK_IMAGES, 10 * tasks)
            yield from rows(f"`{method}`, {10 * tasks} tasks", records[-1], f"{tasks} tasks", records[tasks - 1])
            for unit in ("% right", "norm of the update"):
                first, last = (sum(r[unit] for r in part) / tasks for part in (records[:tasks], records[-tasks:]))
                yield Row(f"`{method}`, each of the last {tasks} tasks", unit, last, f"the first {tasks}", first)
