"""Whole processes, as a user starts them, on generated photos."""

import shutil
import statistics
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from PIL import Image, ImageChops

from benchmarks.common import Row

_PIPELINE = """
import sys, transformers
transformers.pipeline("image-classification", "served", trust_remote_code=True)(sys.argv[1:])
"""
_PYTHON = """
import sys, hf_nullspace
classifier = hf_nullspace.ContinualClassifier.from_base(sys.argv[1])
classifier.learn("small")
classifier.save_pretrained("new")
"""


def write_photos(root: Path, count: int) -> None:
    """Four classes. The grain makes a photo of 12 megapixels a file of 4 MB, as a phone's is."""
    rng = np.random.default_rng(0)
    for name in "abcd":
        shapes = Image.fromarray(rng.integers(20, 236, (30, 40, 3), dtype=np.uint8)).resize((4000, 3000))
        photo = Image.fromarray((np.asarray(shapes) + rng.normal(0, 6, (3000, 4000, 1))).clip(0, 255).astype(np.uint8))
        for size, image in {"large": photo, "small": photo.resize((224, 224))}.items():
            (root / size / name).mkdir(parents=True)
            for index in range(count // 4):  # each is shifted, since `learn` would skip a copy
                shifted = ImageChops.offset(image, index * image.width // 224)
                shifted.save(root / size / name / f"{index}.jpg", quality=90)


def commands(options: Namespace) -> Iterator[Row]:
    with TemporaryDirectory() as scratch:
        root, base, count = Path(scratch), options.model_name_or_path, options.photos
        base = str(Path(base).resolve()) if Path(base).is_dir() else base

        def python(*words: object) -> float:
            times = []
            for _ in range(options.rounds):
                shutil.rmtree(root / "new", ignore_errors=True)
                start = perf_counter()
                subprocess.run([sys.executable, *map(str, words)], cwd=root, check=True, capture_output=True)
                times.append(perf_counter() - start)
            return statistics.median(times)

        def command(*words: object) -> float:
            return python("-m", "hf_nullspace", *words)

        write_photos(root, count)
        bare = python("-c", "")
        for words in ("--help", "list methods", "list recipes"):
            yield Row(f"`{words}`", "s", command(*words.split()), "starting Python", bare)

        learn = ["learn", "new", "--model_name_or_path", base]
        large, small = (command(*learn[:2], folder, *learn[2:]) for folder in ("large", "small"))
        (root / "new").rename(root / "model")
        yield Row(f"`learn`, {count} photos of 12 megapixels", "s", large, "the same at 224 pixels", small)
        yield Row(f"`learn` from Python, {count} photos", "s", python("-c", _PYTHON, base), "the command", small)
        launched = python("-m", "accelerate.commands.launch", "-m", "hf_nullspace", *learn[:2], "small", *learn[2:])
        yield Row(f"`learn` under `accelerate launch`, {count} photos", "s", launched, "the command", small)

        imports = "importing the libraries", python("-c", "import peft; from transformers import SiglipModel")
        yield Row("`export`", "s", command("export", "model", "new"), *imports)
        (root / "new").rename(root / "served")
        for name in ("info", "classes"):
            yield Row(f"`{name}`", "s", command(name, "model"), *imports)
        inputs: dict[str, list[Path]] = {
            "one photo": [root / "small/a/0.jpg"],
            f"{count} photos of 12 megapixels": sorted(root.glob("large/*/*.jpg")),
        }
        for what, paths in inputs.items():
            piped = python("-c", _PIPELINE, *paths)
            yield Row(f"`predict`, {what}", "s", command("predict", "model", *paths), "`pipeline`", piped)
        yield Row(f"`evaluate`, {what}", "s", command("evaluate", "model", "large"), "`pipeline`", piped)
