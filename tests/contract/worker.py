"""The other process of the contract tests. One start serves every method, since starting takes the time."""

import gc
import json
import sys
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate import Accelerator
from safetensors.torch import save_file

import hf_nullspace.classifier.learn  # noqa: F401
from hf_nullspace import ContinualClassifier, protect
from hf_nullspace.backbones.conv.trunks import ARCHITECTURES
from hf_nullspace.registry import CONV, METHODS, PRETRAINED
from hf_nullspace.runtime.distributed import rank, shut_down, world_size
from tests.support import FAMILIES, VISION_ONLY, colour_tasks, start, state_of

CASES = [
    (name, family)
    for name, info in METHODS.items()
    for kind, families in {PRETRAINED: FAMILIES + VISION_ONLY * (info.head == "gaussian"), CONV: ["alexnet"]}.items()
    for family in families * (kind in info.backbones)
]
# Saving and sharing out do not depend on the family, so in other processes the methods take CLIP and SigLIP in turn.
PROCESS_CASES = [case for case in CASES if case[1] != FAMILIES[list(METHODS).index(case[0]) % 2]]
ADAPTER_CASES = [case for case in PROCESS_CASES if case[1] != "alexnet"]
# Batch statistics, attention over the batch and random draws all depend on how a batch is shared out.
EXACT_CASES = [case for case in ADAPTER_CASES if METHODS[case[0]].adapter == "bottleneck" and "moe" not in case[0]]
# Several processes fill a short last batch up with repeats, which one does not.
EXACT = {"dataloader_drop_last": True, "bf16": False, "adapter_dropout": 0, "min_crop_area": 1, "learning_rate": 1e-3}


def narrow_alexnet():
    """Decomposing layers of the real width would take most of the time."""
    real = ARCHITECTURES["alexnet"]
    return patch.dict(ARCHITECTURES, alexnet=replace(real, layers=partial(real.layers, width=256), width=256))


def one_task(folder, checkpoints, task):
    data = colour_tasks()[int(task)]
    for method, family in PROCESS_CASES:
        model = folder / f"{method}-{family}"
        classifier = ContinualClassifier.from_pretrained(model) if int(task) else start(checkpoints[family], method)
        classifier.learn(data)
        classifier.save_pretrained(model)


def all_tasks(folder, checkpoints):
    def save(name, tensors):
        tensors = {key: tensor.detach().contiguous() for key, tensor in tensors.items()}
        save_file(tensors | {"world_size": torch.tensor(world_size())}, folder / f"{name}-{rank()}")

    tasks, variants = colour_tasks(), {"default": (PROCESS_CASES, {}), "exact": (EXACT_CASES, EXACT)}
    for variant, (cases, settings) in variants.items():
        for method, family in cases:
            classifier = start(checkpoints[family], method, per_device_train_batch_size=4, **settings)
            for task in tasks:
                classifier.learn(task, assess=False)
            state = state_of(classifier)
            save(f"{method}-{family}-{variant}", state if variant == "exact" else digests(state))
    save("protect", plain_loop())


def digests(tensors):
    """A conv net's state is large, and only its equality matters."""
    return {key: torch.tensor(zlib.crc32(tensor.contiguous().numpy().tobytes())) for key, tensor in tensors.items()}


def plain_loop():
    accelerator, layer = Accelerator(cpu=True), torch.nn.Linear(20, 3)
    model, optimizer = accelerator.prepare(layer, torch.optim.AdamW(layer.parameters(), lr=0.1))
    handle = protect(model, optimizer)
    torch.manual_seed(rank())
    for _ in range(2):
        before, operators = layer.weight.detach().clone(), handle.method.operators()
        for batch in torch.randn(3, 4, 20):
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        handle.end_task([batch], lambda batch: model(batch).square().mean())
    return {"change": (layer.weight - before).double(), "basis": operators[""].basis_IK, **handle.state_dict()}


if __name__ == "__main__":
    job, folder, checkpoints, *rest = sys.argv[1:]
    gc.freeze()  # as in conftest.py
    with narrow_alexnet():
        {"one_task": one_task, "all_tasks": all_tasks}[job](Path(folder), json.loads(checkpoints), *rest)
    shut_down()
