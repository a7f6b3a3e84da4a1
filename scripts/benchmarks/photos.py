"""Labelled photos, as users have them: serving a model, and learning one. Each contender's accuracy is given too."""

import json
import os
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from transformers import pipeline

from benchmarks.common import Row, now
from hf_nullspace import ContinualClassifier, OnnxClassifier
from hf_nullspace.classifier.task_data import TaskData
from hf_nullspace.data.images import image_content
from hf_nullspace.data.reading import Reading
from hf_nullspace.registry import DEFAULT_METHOD, with_defaults


def write_sample(options: Namespace, folder: Path, count: int, test: bool = False) -> list[Path]:
    """A seeded sample of a split, as class folders. The files keep their bytes."""
    data = TaskData.read(options.photo_dataset, Reading(), test)
    paths = []
    for row in np.random.default_rng(0).permutation(len(data.ids))[:count].tolist():
        paths.append(folder / data.classes[data.ids[row]] / f"{row}.jpg")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        paths[-1].write_bytes(image_content(data.images[row]))
    return paths


def run_python(root: Path, *words: object) -> tuple[float, str]:
    """The seconds and the output of a whole process, which finds no features in the cache."""
    start, env = now(), os.environ | {"HF_ASSETS_CACHE": str(root / "cache")}
    process = subprocess.run([sys.executable, *map(str, words)], env=env, check=True, stdout=subprocess.PIPE, text=True)
    return now() - start, process.stdout


def serving(options: Namespace) -> Iterator[Row]:
    """One model of the default method, in both exports. The contenders are loaded and warm, and take turns."""
    with TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_sample(options, root / "train", options.photos)
        paths = write_sample(options, root / "test", options.test_photos, test=True)
        classifier = ContinualClassifier.from_base(options.model_name_or_path, disable_tqdm=True)
        classifier.learn(root / "train")
        classifier.export(root / "served")
        classifier.export(root / "int8", format="onnx", int8=True)
        contenders: dict[str, Callable[..., Any]] = {
            "`pipeline` in float32": pipeline("image-classification", str(root / "served"), trust_remote_code=True),
            "the model": classifier.predict,
            "the int8 export": OnnxClassifier(root / "int8").predict,
        }
        files, rates, right = list(map(str, paths)), {name: list[float]() for name in contenders}, {}
        for _ in range(options.rounds):
            for name, predict in contenders.items():
                predict(files[:2], top_k=1)
                start, answers = now(), predict(files, top_k=1)
                rates[name].append(len(files) / (now() - start))
                right[name] = 100 * fmean(a[0]["label"] == p.parent.name for a, p in zip(answers, paths, strict=True))
        stock, model, export = contenders
        speed = {name: median(values) for name, values in rates.items()}
        target = "4 times, or 2.5 without bf16"
        yield Row(f"Files to labels, {export}", "images/s", speed[export], stock, speed[stock], target)
        yield Row(f"The same, on {len(files)} photos", "% right", right[export], stock, right[stock], "within 0.5")
        yield Row(f"Files to labels, {model}", "images/s", speed[model], stock, speed[stock])
        yield Row(f"The same, on {len(files)} photos", "% right", right[model], stock, right[stock])

        cold, bare = (
            median(run_python(root, *words)[0] for _ in range(3))
            for words in (["-m", "hf_nullspace", "predict", root / "int8", files[0]], ["-c", "import onnxruntime"])
        )
        yield Row(f"A cold `predict` of one photo, {export}", "s", cold, "importing ONNX Runtime", bare, "1.5 s")


def learning(options: Namespace) -> Iterator[Row]:
    """Each is one whole process, from the photos to a saved model, and runs once."""
    base = options.learn_model or options.model_name_or_path
    epochs = with_defaults(DEFAULT_METHOD, base, {})["num_train_epochs"]
    with TemporaryDirectory() as scratch:
        root = Path(scratch)
        count = len(write_sample(options, root / "train", options.learn_photos))
        tested = len(write_sample(options, root / "test", options.test_photos, test=True))
        seconds, _ = run_python(
            root, "-m", "hf_nullspace", "learn", root / "model", root / "train", "--model_name_or_path", base
        )
        right = ContinualClassifier.from_pretrained(root / "model").evaluate(root / "test")["accuracy"]
        start, output = time.time(), run_python(root, Path(__file__).with_name("stock_lora.py"), base, root, epochs)[1]
        stock, name = json.loads(output.splitlines()[-1]), f"a stock LoRA, {epochs:g} epochs"
    yield Row(f"The default `learn`, {count:,} photos", "s", seconds, name, stock["saved_at"] - start, "half as long")
    yield Row(f"The same, on {tested} other photos", "% right", right, name, stock["accuracy"], "no lower")
