"""Tiny random checkpoints, small datasets and subprocess helpers."""

import os
import socket
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image
from PIL import Image as PILImage
from tokenizers import Tokenizer, models, processors
from transformers import (
    BitImageProcessorPil,
    CLIPConfig,
    CLIPImageProcessorPil,
    CLIPModel,
    Dinov2Config,
    Dinov2Model,
    PreTrainedTokenizerFast,
    SiglipConfig,
    SiglipImageProcessorPil,
    SiglipModel,
    TrainingArguments,
    ViTConfig,
    ViTForImageClassification,
    ViTImageProcessorPil,
)

from hf_nullspace import ContinualClassifier, split_tasks
from hf_nullspace.registry import CONV_NETS, METHODS, PRETRAINED

ROOT = Path(__file__).parent.parent
CIFAR100 = Path(os.environ.get("HF_NULLSPACE_CIFAR100", ROOT.parent / "shared/data/cifar100"))
SIGLIP = "google/siglip-base-patch16-224"
FAMILIES = ["clip", "siglip"]
VISION_ONLY = ["vit", "dinov2"]
COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 200, 30),
    "blue": (30, 30, 220),
    "yellow": (220, 220, 30),
    "black": (20, 20, 20),
    "white": (235, 235, 235),
}
QUICK = {
    "per_device_train_batch_size": 8,
    "num_train_epochs": 2,
    "warmup_steps": 0.2,
    "learning_rate": 1e-2,
    "adapter_bottleneck": 8,
    "disable_tqdm": True,
}
CHECKPOINTING = {
    "activation_checkpointing"
    if hasattr(TrainingArguments, "activation_checkpointing")
    else "gradient_checkpointing": True
}
QUICK_CONV = {"per_device_train_batch_size": 8, "num_train_epochs": 2, "disable_tqdm": True}
ON_PRETRAINED = [name for name, info in METHODS.items() if PRETRAINED in info.backbones]

needs_cifar = pytest.mark.skipif(not CIFAR100.is_dir(), reason="set HF_NULLSPACE_CIFAR100 to a copy of CIFAR-100")


def save_tiny_checkpoint(family, folder, seed=0):
    """Three vision layers of width 32 on 32-pixel images, and a tokenizer of single characters."""
    vocabulary = {token: i for i, token in enumerate(["<pad>", "<unk>", "<s>", "</s>", *string.printable])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", 3)])
    PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)

    tower = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    vision = tower | {"num_hidden_layers": 3, "image_size": 32, "patch_size": 8}
    tokens = {"vocab_size": len(vocabulary), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    text = tower | tokens | {"num_hidden_layers": 2, "max_position_embeddings": 40}
    square = {"height": 32, "width": 32}
    torch.manual_seed(seed)
    if family == "clip":
        model = CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=24))
        processor = CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=square)
    elif family == "vit":
        model, processor = ViTForImageClassification(ViTConfig(**vision)), ViTImageProcessorPil(size=square)
    elif family == "dinov2":
        del vision["intermediate_size"]
        model, processor = (
            Dinov2Model(Dinov2Config(**vision)),
            BitImageProcessorPil(size={"shortest_edge": 36}, crop_size=square),
        )
    else:
        model = SiglipModel(SiglipConfig(text_config=text, vision_config=vision))
        model.logit_bias.data.fill_(-2)
        processor = SiglipImageProcessorPil(size=square)
    if family in FAMILIES:
        model.logit_scale.data.fill_(3)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") and parameter.numel() > 1:  # they start at zero, which would hide a dropped one
            parameter.data.normal_(std=0.05)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def colour_image(name, rng, size=(16, 16)):
    pixels = rng.normal(COLOURS[name], 25, (*size, 3))
    return PILImage.fromarray(pixels.clip(0, 255).astype(np.uint8))


def colours(train=8, test=4):
    """Six classes of noisy plain colours."""
    rng = np.random.default_rng(0)
    features = Features({"image": Image(), "label": ClassLabel(names=list(COLOURS))})

    def split(count):
        names = list(COLOURS) * count
        return Dataset.from_dict({"image": [colour_image(name, rng) for name in names], "label": names}, features)

    return DatasetDict({"train": split(train), "test": split(test)})


def photo_folder(root, classes, count=4):
    """Class folders of JPEGs of mixed sizes, from a mapping of class names to colours."""
    rng = np.random.default_rng(0)
    for name, colour in classes.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            colour_image(colour, rng, (20 + 9 * index, 40)).save(root / name / f"{index}.jpg")
    return root


def colour_tasks():
    return split_tasks(colours(), 3)


def start(checkpoint, method="dmnsp", method_args=None, **settings):
    """A classifier that trains and keeps the update, however few and easy its images."""
    if settings.get("head", METHODS[method].head) == "gaussian":
        method_args = {"min_images": 0, "guard": False} | (method_args or {})
    if method == "adam_nscl" and checkpoint not in CONV_NETS:  # a = 10 leaves a tower this narrow five directions
        method_args = {"a": 100} | (method_args or {})
    quick = QUICK_CONV if checkpoint in CONV_NETS else QUICK
    return ContinualClassifier.from_base(checkpoint, method, method_args, **quick | settings)


def state_of(classifier):
    """Every tensor that a classifier has learned."""
    return classifier.backbone.weights() | classifier.state.memory() | classifier.state.head | classifier.state.shared


def features_of(classifier, images):
    return classifier.backbone.read(images).features()


def task_of(classifier, index):
    """The `task` argument of `predict`, which only a conv net takes."""
    return index if classifier.manifest.head.needs_task else None


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def scores(classifier, images, task=None):
    """One row per image, by class id."""
    rows = [{p["label"]: p["score"] for p in row} for row in classifier.predict(images, top_k=999, task=task)]
    return torch.tensor([[row.get(name, 0.0) for name in classifier.classes] for row in rows])


def flags(settings):
    return [word for key, value in settings.items() for word in (f"--{key}", str(value))]


def python(*arguments, status=0, cwd=ROOT, env=None):
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert process.returncode == status, process.stderr[-4000:]
    return process


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(config, *arguments, port=None, status=0):
    """`accelerate launch` under a shipped config, with two CPU processes on loopback."""
    options = ["--config_file", ROOT / f"recipes/accelerate/{config}.yaml", "--num_processes", 2]
    where = ["--main_process_ip", "127.0.0.1", "--main_process_port", port or free_port()]
    return python("-m", "accelerate.commands.launch", *options, *where, *arguments, status=status)


def launch_two(*arguments):
    return launch("one_machine", *arguments)


def everything_in(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
