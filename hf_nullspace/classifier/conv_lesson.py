"""One task of a classifier on a conv net, as its method sees it."""

import torch
from torch import Tensor

from hf_nullspace.catalog import method_info
from hf_nullspace.classifier.lesson import ImageLesson
from hf_nullspace.errors import require
from hf_nullspace.methods.probe import Probe
from hf_nullspace.models import norm_statistics
from hf_nullspace.models.conv_encoder import ConvEncoder, ConvTaskModel
from hf_nullspace.models.conv_net import task_columns
from hf_nullspace.models.head import Head
from hf_nullspace.models.task_scaling import is_scaling
from hf_nullspace.runtime.distributed import from_main, world_size
from hf_nullspace.training.conv_trainer import ConvTrainer

# The images behind a task's normalisation statistics, those behind their drift, and how many go through at once.
_OWN_SAMPLE, _DRIFT_SAMPLE, _BATCH = 2048, 512, 256


class ConvLesson(ImageLesson):
    """The task's classes get new heads. Old heads train too only under a method that replays their images."""

    def __post_init__(self) -> None:
        super().__post_init__()
        encoder, head = self.scorer.encoder, self.scorer.state.head
        assert isinstance(encoder, ConvEncoder)
        self.encoder, self._sizes = encoder, self.manifest.task_sizes
        require(min(self._sizes[self.index :]) > 1, "A conv net's task needs two classes, for its head to tell apart.")
        require(len(self.labels) >= 2 * world_size(), "A conv net's task needs two images for each process.")
        self._has_scalings = any(map(is_scaling, self.scorer.state.weights))
        self._num_old = sum(self._sizes[: self.index])
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.task_seed)
            new_CD = encoder.architecture.initialise(
                torch.empty(self.num_classes - self._num_old, encoder.embedding_size)
            )
        self._weight_CD = torch.cat([head["weight"], new_CD]) if head else new_CD

    def train(self, rows: Tensor, classes: Tensor) -> Probe:
        first = 0 if method_info(self.manifest.method).stores_images else self._num_old
        model = ConvTaskModel(self.encoder, self._weight_CD, self._sizes, first)
        before = self._as_old_tasks_see()
        probe = self._fit(ConvTrainer, model, rows, self.labels)
        for task, pair in enumerate(zip(before, self._as_old_tasks_see(), strict=True)):
            norm_statistics.carry(task, *pair)
        self._weight_CD = torch.cat([self._weight_CD[:first], model.heads.detach().cpu()])
        return probe

    def head(self) -> Head:
        """Also stores the new tasks' normalisation statistics, without which their heads cannot predict."""
        for task, columns in list(enumerate(task_columns(self._sizes)))[self.index :]:
            own_N = (columns.start <= self.labels) & (self.labels < columns.stop)
            norm_statistics.append(self._measure(task, own_N, _OWN_SAMPLE))
        if world_size() > 1:
            self.encoder.load_weights(from_main(self.encoder.weights()))
        return Head(self._weight_CD, torch.zeros(self.num_classes))

    def _as_old_tasks_see(self) -> list[norm_statistics.Statistics]:
        """The statistics of the new images, which stand in for the old ones. Only scalings make them differ by task."""
        views = range(self.index if self._has_scalings else min(self.index, 1))
        measured = [
            self._measure(task, torch.ones_like(self.labels, dtype=torch.bool), _DRIFT_SAMPLE) for task in views
        ]
        return measured if self._has_scalings else measured * self.index

    def _measure(self, task: int, among_N: Tensor, samples: int) -> norm_statistics.Statistics:
        order = torch.randperm(len(self.labels), generator=self.generator())
        rows = order[among_N[order]][:samples]
        batches = (self.scorer.pixel_values(self.pixels, part) for part in rows.tensor_split(-(-len(rows) // _BATCH)))
        with self.timed():
            return norm_statistics.measure(self.encoder.trunk, task, batches)
