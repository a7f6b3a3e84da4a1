"""Filling in the accuracy matrix. Every test image counts exactly once, on any number of processes."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from hf_nullspace.classifier.classifier import ContinualClassifier
from hf_nullspace.data.cache import whole_batches
from hf_nullspace.data.columns import find_image_column, image_sources
from hf_nullspace.experiment.benchmark import Benchmark
from hf_nullspace.registry import method_info
from hf_nullspace.runtime.distributed import own_share, total

# The GPCNS paper tests in batches of this size.
_PAPER_BATCH = 64


class Rows(NamedTuple):
    """One row of the accuracy matrix, as the run reports it and as the saved model would score."""

    reported: list[float | None]
    saved_model: list[float | None]


class Evaluator:
    """It embeds this process's share of the images anew only if the weights change."""

    def __init__(self, classifier: ContinualClassifier, benchmark: Benchmark, progress: bool) -> None:
        self.classifier, self.sizes = classifier, benchmark.test_sizes
        self.names = [name for task in benchmark.class_names for name in task]
        self.class_counts = list(accumulate(map(len, benchmark.class_names)))
        self.batch_statistics = benchmark.settings.eval_batch_statistics
        self.images, self.labels, self.batch_sizes = [], [], []
        for task, labels in zip(benchmark.tasks, benchmark.test_labels, strict=True):
            # One fixed shuffle, in whole batches: the statistics of a batch of one class would hide that class.
            order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
            batches = own_share(
                whole_batches(order, _PAPER_BATCH) if self.batch_statistics else order.sort()[0].split(1)
            )
            rows = torch.cat([order[:0], *batches]).tolist()
            sources = image_sources(task["test"].select(rows), find_image_column(task["test"].features))
            self.images.append(classifier.backbone.read(sources, progress, classifier.settings["feature_cache"]))
            self.images[-1].load()
            self.labels.append(torch.tensor(labels[rows]))
            self.batch_sizes.append([len(batch) for batch in batches])
        self._weights = classifier.state.weights
        self._embeddings: list[Tensor] = []

    def untrained(self) -> tuple[list[float | None] | None, float | None]:
        """The accuracy on each task j among the classes of tasks 0 … j, and on all images among all classes."""
        if not self.classifier.backbone.text:
            return None, None
        logits = self._logits(len(self.sizes))
        return self._row(logits, 0), 100 * sum(self._correct(logits, len(self.sizes) - 1)) / sum(self.sizes)

    def after(self, task: int) -> Rows:
        """The tasks so far and, for forward transfer, the next if the method can score it."""
        manifest = self.classifier.manifest
        ahead = manifest.head.scores_unseen and not method_info(manifest.method).differs_by_task
        count = min(task + 1 + ahead, len(self.sizes))
        saved = self._row(self._logits(count), task)
        return Rows(
            self._row(self._logits(count, batch_statistics=True), task) if self.batch_statistics else saved, saved
        )

    def _logits(self, num_tasks: int, batch_statistics: bool = False) -> list[Tensor]:
        state, backbone = self.classifier.state, self.classifier.backbone
        if state.differs_by_task:
            return [
                state.logits(
                    images, None, torch.full((len(images),), j), self.batch_sizes[j] if batch_statistics else None
                )
                for j, images in enumerate(self.images[:num_tasks])
            ]
        if not all(torch.equal(tensor, self._weights[name]) for name, tensor in state.weights.items()):
            self._embeddings, self._weights = [], state.weights
        self._embeddings += [images.features() for images in self.images[len(self._embeddings) : num_tasks]]
        head, known = state.open_head(), state.manifest.prompts
        if backbone.text and (unseen := self.names[len(known) : self.class_counts[num_tasks - 1]]):
            names = backbone.text.embed_names(backbone.prompts_with(known, unseen)[len(known) :])
            head = head.with_unseen(names, backbone.feature_size)
        return [head.scores(z_BD).cpu() for z_BD in self._embeddings[:num_tasks]]

    def _row(self, logits: list[Tensor], task: int) -> list[float | None]:
        return _per_cent(self._correct(logits, task), self.sizes)

    def _correct(self, logits: list[Tensor], task: int) -> list[int]:
        """Right answers on each task j, with the classes of tasks 0 … max(task, j) as candidates."""
        counts = [
            (logits_BC[:, : self.class_counts[max(task, j)]].argmax(1) == self.labels[j]).sum()
            for j, logits_BC in enumerate(logits)
        ]
        return total(torch.stack(counts)).tolist()


def _per_cent(counts: list[int], sizes: list[int]) -> list[float | None]:
    measured = [100 * count / size for count, size in zip(counts, sizes, strict=False)]
    return [*measured, *[None] * (len(sizes) - len(measured))]
