"""Filling in the accuracy matrix. Every test image counts exactly once, on any number of processes."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from datasets import Dataset
from torch import Tensor

from hf_nullspace.catalog import method_info
from hf_nullspace.classifier.classifier import ContinualClassifier
from hf_nullspace.classifier.features import FrozenFeatures
from hf_nullspace.data.cache import decode, keep_near, whole_batches
from hf_nullspace.data.columns import find_image_column, image_sources
from hf_nullspace.data.images import ImageSource
from hf_nullspace.experiment.benchmark import Benchmark
from hf_nullspace.models.conv_net import task_columns
from hf_nullspace.models.task_view import viewing
from hf_nullspace.runtime.distributed import own_share, total

# The GPCNS paper tests in batches of this size.
_PAPER_BATCH = 64


class Rows(NamedTuple):
    """One row of the accuracy matrix, as the run reports it and as the saved model would score."""

    reported: list[float | None]
    saved_model: list[float | None]


class Evaluator:
    """For class-incremental runs. It embeds this process's share of the images anew only if the weights change."""

    def __init__(self, classifier: ContinualClassifier, benchmark: Benchmark, progress: bool) -> None:
        self.classifier, self.progress = classifier, progress
        self.names = [name for task in benchmark.class_names for name in task]
        self.class_counts = list(accumulate(map(len, benchmark.class_names)))
        self.sizes = benchmark.test_sizes
        shares = [list(own_share(range(size))) for size in self.sizes]
        tests = [task["test"].select(rows) for task, rows in zip(benchmark.tasks, shares, strict=True)]
        self.labels = [torch.tensor(labels[rows]) for labels, rows in zip(benchmark.test_labels, shares, strict=True)]
        self._weights, info = classifier.state.weights, method_info(classifier.manifest.method)
        self.pixels: list[Tensor] = []
        self._embeddings: list[Tensor] = []
        if info.trains and not info.on_features:
            self.pixels = [_decode(test, classifier, progress) for test in tests]
        else:
            frozen = FrozenFeatures(classifier.scorer, classifier.settings["feature_cache"], progress)
            self._embeddings = [frozen.images(_sources(test), range(len(test))) for test in tests]

    def untrained(self) -> tuple[list[float | None] | None, float | None]:
        """The accuracy on each task j among the classes of tasks 0 … j, and on all images among all classes."""
        if not self.classifier.encoder.has_text:
            return None, None
        logits = self._logits(len(self.sizes))
        last = len(self.sizes) - 1
        return self._row(logits, 0), 100 * sum(self._correct(logits, last)) / sum(self.sizes)

    def after(self, task: int) -> Rows:
        """The tasks so far and, for forward transfer, the next if the method can score it."""
        ahead = method_info(self.classifier.manifest.method).scores_unseen
        row = self._row(self._logits(min(task + 1 + ahead, len(self.sizes))), task)
        return Rows(row, row)

    def _logits(self, num_tasks: int) -> list[Tensor]:
        classifier, scorer = self.classifier, self.classifier.scorer
        if classifier.state.differs_by_task:
            return [scorer.logits(pixels, progress=self.progress) for pixels in self.pixels[:num_tasks]]
        # Embeddings hold until the adapter changes.
        if not all(torch.equal(tensor, self._weights[name]) for name, tensor in classifier.state.weights.items()):
            self._embeddings, self._weights = [], classifier.state.weights
        for pixels in self.pixels[len(self._embeddings) : num_tasks]:
            self._embeddings.append(scorer.features(pixels, progress=self.progress))
        head = scorer.head_with(self.names[len(classifier.classes) : self.class_counts[num_tasks - 1]])
        return [scorer.scores(z_BD, head) for z_BD in self._embeddings[:num_tasks]]

    def _row(self, logits: list[Tensor], task: int) -> list[float | None]:
        return _per_cent(self._correct(logits, task), self.sizes)

    def _correct(self, logits: list[Tensor], task: int) -> list[int]:
        """Right answers on each task j, with the classes of tasks 0 … max(task, j) as candidates."""
        counts = [
            (logits_BC[:, : self.class_counts[max(task, j)]].argmax(1) == self.labels[j]).sum()
            for j, logits_BC in enumerate(logits)
        ]
        return total(torch.stack(counts)).tolist()


class TaskEvaluator:
    """For task-incremental runs, where an image's task is known and only its classes are candidates."""

    def __init__(self, classifier: ContinualClassifier, benchmark: Benchmark, progress: bool) -> None:
        self.classifier, self.sizes = classifier, benchmark.test_sizes
        self.batch_statistics = benchmark.settings.eval_batch_statistics
        self.columns = task_columns([len(names) for names in benchmark.class_names])
        self.pixels = [_decode(task["test"], classifier, progress) for task in benchmark.tasks]
        self.labels = [torch.tensor(labels) for labels in benchmark.test_labels]

    def untrained(self) -> tuple[None, None]:
        return None, None

    def after(self, task: int) -> Rows:
        saved = self._row(task, batch_statistics=False)
        return Rows(self._row(task, batch_statistics=True) if self.batch_statistics else saved, saved)

    @torch.no_grad()
    def _row(self, last: int, batch_statistics: bool) -> list[float | None]:
        scorer, counts = self.classifier.scorer, torch.zeros(last + 1, dtype=torch.long)
        head, encoder = scorer.head_with([]), scorer.encoder.eval()
        for task, columns in enumerate(self.columns[: last + 1]):
            # One fixed shuffle: the statistics of a batch of one class would hide that class.
            order = torch.randperm(self.sizes[task], generator=torch.Generator().manual_seed(0))
            with viewing(task, batch_statistics):
                for rows in own_share(whole_batches(order, _PAPER_BATCH)):
                    logits_BC = head(encoder.image_features(scorer.pixel_values(self.pixels[task], rows))).cpu()
                    counts[task] += (logits_BC[:, columns].argmax(1) + columns.start == self.labels[task][rows]).sum()
        return _per_cent(total(counts).tolist(), self.sizes)


def _sources(test: Dataset) -> Sequence[ImageSource]:
    return image_sources(test, find_image_column(test.features))


def _decode(test: Dataset, classifier: ContinualClassifier, progress: bool) -> Tensor:
    return keep_near(decode(_sources(test), classifier.manifest.preprocessing, progress), classifier.encoder.device)


def _per_cent(counts: list[int], sizes: list[int]) -> list[float | None]:
    measured = [100 * count / size for count, size in zip(counts, sizes, strict=False)]
    return [*measured, *[None] * (len(sizes) - len(measured))]
