"""An AlexNet epoch of task 5 under GPCNS, beside the way of the authors' code, in one run.

Both have the same 4,750 training and 250 validation images, and the same projectors, from four tasks of one epoch.
The authors' way is float32 with torch's own layers. It computes all ten heads, copies each batch from the host,
multiplies each gradient by a dense P, and passes over the training set after each epoch, to print its accuracy.
"""

import statistics
from argparse import Namespace
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers import TrainerCallback

from benchmarks.common import TIMED, Row, load_tasks, now
from hf_nullspace import ContinualClassifier
from hf_nullspace.data.cache import decode

BATCH, TIMED_TASK = 64, 4


class EpochClock(TrainerCallback):
    """An epoch lasts until the next begins, so its validation counts."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(now())

    def seconds(self) -> float:
        """The median, less the first epoch, which warms up."""
        return statistics.median(end - start for start, end in pairwise(self.times[1:]))


def plain_alexnet() -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs, kernel, dropout in [(3, 64, 4, 0.2), (64, 128, 3, 0.2), (128, 256, 2, 0.5)]:
        layers += [nn.Conv2d(inputs, outputs, kernel, bias=False), nn.BatchNorm2d(outputs, track_running_stats=False)]
        layers += [nn.ReLU(), nn.Dropout(dropout), nn.MaxPool2d(2)]
    layers.append(nn.Flatten())
    for inputs in (1024, 2048):
        layers += [nn.Linear(inputs, 2048, bias=False), nn.BatchNorm1d(2048, track_running_stats=False)]
        layers += [nn.ReLU(), nn.Dropout(0.5)]
    return nn.Sequential(*layers)


def time_authors_way(classifier: ContinualClassifier, task: Dataset, epochs: int) -> float:
    device, preprocessing, method = (
        classifier.backbone.device,
        classifier.manifest.preprocessing,
        classifier.state.rule(),
    )
    method.before_task(classifier.backbone)
    operators = [
        projector.operator for projector in method.projectors(torch.optim.SGD(classifier.backbone.parameters()))
    ]
    trunk, heads = plain_alexnet().to(device), [nn.Linear(2048, 10, bias=False).to(device) for _ in range(10)]
    weights = [layer.weight for layer in trunk if isinstance(layer, nn.Conv2d | nn.Linear)]
    dense = [P(torch.eye(w[0].numel(), dtype=torch.float64)).to(w) for P, w in zip(operators, weights, strict=True)]
    optimizer = torch.optim.SGD([*trunk.parameters(), *heads[TIMED_TASK].parameters()], lr=0.05)
    images, labels = preprocessing(decode(task["image"][:], preprocessing)), torch.tensor(task["label"][:]) % 10
    held, trained = torch.randperm(len(labels)).tensor_split([len(labels) // 20])

    def loss(rows: Tensor) -> Tensor:
        features = trunk(images[rows].to(device))
        return nn.functional.cross_entropy([head(features) for head in heads][TIMED_TASK], labels[rows].to(device))

    clock = EpochClock()
    for epoch in range(epochs + 1):
        clock.on_epoch_begin()
        trunk.train()
        order = trained[torch.randperm(len(trained))]
        for rows in order.split(BATCH)[: None if epoch else 3]:
            optimizer.zero_grad()
            loss(rows).backward()
            for weight, projector_II in zip(weights, dense, strict=True):
                assert weight.grad is not None
                weight.grad = (weight.grad.flatten(1) @ projector_II).view_as(weight)
            optimizer.step()
        trunk.eval()
        with torch.no_grad():
            for rows in (*(order.split(BATCH) if epoch else ()), *held.split(BATCH)):
                loss(rows).item()
    clock.on_epoch_begin()
    return clock.seconds()


def conv(options: Namespace) -> Iterator[Row]:
    tasks = load_tasks(options, TIMED_TASK + 1, 10, options.task_images)
    settings = {"learning_rate": 0.05, "num_train_epochs": 1, "disable_tqdm": True}
    classifier = ContinualClassifier.from_base("alexnet", "gpcns", {"epsilon_step": 0.003}, None, **settings)
    for task in tasks[:TIMED_TASK]:
        classifier.learn(task, **TIMED)
    authors, clock = time_authors_way(classifier, tasks[TIMED_TASK], options.rounds), EpochClock()
    classifier.learn(tasks[TIMED_TASK], num_train_epochs=options.rounds + 2, callbacks=[clock], **TIMED)
    yield Row("An AlexNet epoch of task 5 under `gpcns`", "s", clock.seconds(), "the authors' way", authors)
