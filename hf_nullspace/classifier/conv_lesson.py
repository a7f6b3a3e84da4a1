"""One task of a classifier on a conv net, as its method sees it."""

import torch
from torch import Tensor

from hf_nullspace.catalog import method_info
from hf_nullspace.classifier.lesson import ImageLesson
from hf_nullspace.classifier.settings import task_seed
from hf_nullspace.errors import require
from hf_nullspace.methods.probe import Probe
from hf_nullspace.models.conv_encoder import ConvEncoder, ConvTaskModel
from hf_nullspace.models.conv_net import task_columns
from hf_nullspace.models.head import Head
from hf_nullspace.models.task_view import viewing
from hf_nullspace.runtime.distributed import from_main, world_size
from hf_nullspace.training.conv_trainer import ConvTrainer

# The images behind a task's normalisation statistics, and how many of them go through the network at once.
_STATISTICS_SAMPLE, _STATISTICS_BATCH = 2048, 256


class ConvLesson(ImageLesson):
    """The task's classes get new heads. Old heads train too only under a method that replays their images."""

    def __post_init__(self) -> None:
        super().__post_init__()
        encoder, head = self.scorer.encoder, self.scorer.state.head
        assert isinstance(encoder, ConvEncoder)
        self.encoder, self._sizes = encoder, self.manifest.task_sizes
        require(min(self._sizes[self.index :]) > 1, "A conv net's task needs two classes, for its head to tell apart.")
        require(len(self.labels) >= 2 * world_size(), "A conv net's task needs two images for each process.")
        self._num_old = sum(self._sizes[: self.index])
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(task_seed(self.settings["seed"], self.index))
            new_CD = encoder.architecture.initialise(
                torch.empty(self.num_classes - self._num_old, encoder.embedding_size)
            )
        self._weight_CD = torch.cat([head["weight"], new_CD]) if head else new_CD

    def train(self, rows: Tensor, classes: Tensor) -> Probe:
        first = 0 if method_info(self.manifest.method).stores_images else self._num_old
        model = ConvTaskModel(self.encoder, self._weight_CD, self._sizes, first)
        probe = self._fit(ConvTrainer, model, rows, self.labels)
        self._weight_CD = torch.cat([self._weight_CD[:first], model.heads.detach().cpu()])
        return probe

    def head(self) -> Head:
        """Also stores the new tasks' normalisation statistics, without which their heads cannot predict."""
        with self.timed():
            order = torch.randperm(len(self.labels), generator=self.generator())
            for task, columns in list(enumerate(task_columns(self._sizes)))[self.index :]:
                rows = order[(columns.start <= self.labels[order]) & (self.labels[order] < columns.stop)]
                parts = rows[:_STATISTICS_SAMPLE].tensor_split(-(-len(rows[:_STATISTICS_SAMPLE]) // _STATISTICS_BATCH))
                with viewing(task, batch_statistics=True):
                    self.encoder.add_statistics(self.scorer.pixel_values(self.pixels, part) for part in parts)
            if world_size() > 1:
                self.encoder.load_weights(from_main(self.encoder.weights()))
        return Head(self._weight_CD, torch.zeros(self.num_classes))
