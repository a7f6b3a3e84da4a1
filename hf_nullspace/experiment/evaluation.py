"""Filling in the accuracy matrix."""

from itertools import accumulate

import torch
from torch import Tensor

from hf_nullspace.catalog import method_info
from hf_nullspace.classifier.classifier import ContinualClassifier
from hf_nullspace.data.cache import decode, keep_near
from hf_nullspace.data.columns import find_image_column, image_sources
from hf_nullspace.experiment.benchmark import Benchmark
from hf_nullspace.runtime.distributed import own_share, total


class Evaluator:
    """Holds this process's share of the test images, decoded once. Every image counts exactly once."""

    def __init__(self, classifier: ContinualClassifier, benchmark: Benchmark, progress: bool) -> None:
        self.classifier, self.progress = classifier, progress
        self.names = [name for task in benchmark.class_names for name in task]
        self.class_counts = list(accumulate(map(len, benchmark.class_names)))
        self.sizes = benchmark.test_sizes
        self.pixels: list[Tensor] = []
        self.labels: list[Tensor] = []
        for task, labels in zip(benchmark.tasks, benchmark.test_labels, strict=True):
            rows = list(own_share(range(len(labels))))
            sources = image_sources(task["test"].select(rows), find_image_column(task["test"].features))
            pixels = decode(sources, classifier.manifest.preprocessing, progress)
            self.pixels.append(keep_near(pixels, classifier.encoder.device))
            self.labels.append(torch.tensor(labels[rows]))
        self._embeddings: list[Tensor] = []
        self._adapter = classifier.state.adapter

    def untrained(self) -> tuple[list[float | None] | None, float | None]:
        """The accuracy on each task j among the classes of tasks 0 … j, and on all images among all classes."""
        if not self.classifier.encoder.has_text:
            return None, None
        logits = self._logits(len(self.sizes))
        last = len(self.sizes) - 1
        return self._row(logits, 0), 100 * sum(self._correct(logits, last)) / sum(self.sizes)

    def after(self, task: int) -> list[float | None]:
        """One row of the matrix: the tasks so far and, for forward transfer, the next if the method can score it."""
        ahead = method_info(self.classifier.manifest.method).scores_by_text
        return self._row(self._logits(min(task + 1 + ahead, len(self.sizes))), task)

    def _logits(self, num_tasks: int) -> list[Tensor]:
        classifier = self.classifier
        # Embeddings hold until the adapter changes.
        if not all(torch.equal(tensor, self._adapter[name]) for name, tensor in classifier.state.adapter.items()):
            self._embeddings, self._adapter = [], classifier.state.adapter
        for pixels in self.pixels[len(self._embeddings) : num_tasks]:
            self._embeddings.append(classifier.embed(pixels, progress=self.progress))
        head = classifier.head_with(self.names[len(classifier.classes) : self.class_counts[num_tasks - 1]])
        return [head(z_BD).cpu() for z_BD in self._embeddings[:num_tasks]]

    def _row(self, logits: list[Tensor], task: int) -> list[float | None]:
        measured = [100 * count / size for count, size in zip(self._correct(logits, task), self.sizes, strict=False)]
        return [*measured, *[None] * (len(self.sizes) - len(measured))]

    def _correct(self, logits: list[Tensor], task: int) -> list[int]:
        """Right answers on each task j, with the classes of tasks 0 … max(task, j) as candidates."""
        counts = [
            (logits_BC[:, : self.class_counts[max(task, j)]].argmax(1) == self.labels[j]).sum()
            for j, logits_BC in enumerate(logits)
        ]
        return total(torch.stack(counts)).tolist()
