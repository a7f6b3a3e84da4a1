"""Trying a Gaussian head on a task's images, and on stand-ins for old ones whose images are gone.

Shapes: N images, C classes, D the features' size.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hf_nullspace.backbones.head_scores import learned_logits
from hf_nullspace.backbones.linear import Linear
from hf_nullspace.heads.base import Trial
from hf_nullspace.heads.discriminant.bursts import take_bursts
from hf_nullspace.heads.discriminant.evidence import brier_scores
from hf_nullspace.heads.discriminant.fit import Fit, Fitter
from hf_nullspace.heads.discriminant.memory import MAX_TRIALS, Memory, trials_per_class
from hf_nullspace.heads.discriminant.metric import Trials
from hf_nullspace.runtime.distributed import from_main

_CHUNK = 1024


def hold_out(labels_N: Tensor, bursts_N: Tensor, generator: torch.Generator) -> Tensor:
    """A mask of the images that an adapter does not train on: about an eighth of each class, and 50 to 400 in all."""
    share = min(min(max(len(labels_N) / 8, 50), 400) / len(labels_N), 0.5)
    counts_C = labels_N.bincount()
    return take_bursts(bursts_N, labels_N, (counts_C * share).ceil(), counts_C // 2, generator)


@dataclass(frozen=True)
class Candidate:
    """The memory and the head that go with one set of weights, and how they do on the trials."""

    memory: Memory
    fitter: Fitter
    fit: Fit
    images: Trials
    """All the task's images."""
    tried_N: Tensor
    """The indices of those that the head was tried on."""
    stand_ins: Trials | None
    """For the images of earlier tasks, if there are any and the examiner is to judge an update."""

    @property
    def z_ND(self) -> Tensor:
        """The embeddings of all the task's images."""
        return self.images.z_ND[:, : self.fitter.widths[0]]

    @property
    def means_CD(self) -> Tensor:
        """Each class's mean embedding over all its images. It is zero for a class that has none."""
        batches, count, size = self.fitter.batches, self.fitter.num_classes, self.fitter.widths[0]
        shares_G = batches.counts_G / batches.classes_G.bincount(batches.counts_G)[batches.classes_G]
        return torch.zeros(count, size).index_add(0, batches.classes_G, batches.means_GD[:, :size] * shares_G[:, None])

    @cached_property
    def new_loss(self) -> float:
        """The mean Brier score of the tried images."""
        trials = self.images.only(self.tried_N[self.fitter.possible(self.images)[self.tried_N]])
        losses_N = brier_scores(self.fitter.logits(self.fit.settings, trials), self._labels(trials))
        return from_main(float(losses_N.mean().nan_to_num(2)))

    @cached_property
    def old_accuracy(self) -> float | None:
        """That of the stand-ins, in per cent. It compares two candidates well, but is no figure for a report."""
        if not self.stand_ins:
            return None
        trials = self.stand_ins.only(self.fitter.possible(self.stand_ins))
        if len(trials.z_ND):
            logits_NC = self.fitter.logits(self.fit.settings, trials)
        else:  # a class of one image cannot be left out of itself, so it counts only if no other can
            trials, logits_NC = self.stand_ins, learned_logits(self.stand_ins.z_ND, self.fit.tensors)
        return from_main(100 * float((logits_NC.argmax(1) == self._labels(trials)).double().mean()))

    def held_out(self, usable_N: Tensor) -> Trial:
        """The predictions for these images, each made without its burst."""
        parts = [(rows, logits.argmax(1)) for rows, logits in self.left_out(usable_N)]
        rows, predictions = map(torch.cat, zip(*parts, strict=True))
        labels = self.fitter.batches.classes_G[self.images.batches_N[rows]]
        return Trial(labels, predictions, len(self.images.bursts_N[rows].unique()))

    def left_out(self, usable_N: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The indices and the logits of those of these images that can be left out, some bursts at a time."""
        rows = torch.nonzero(usable_N & self.fitter.possible(self.images))[:, 0]
        bursts, order = self.images.bursts_N[rows].sort(stable=True)
        sizes = (torch.searchsorted(bursts, bursts) // _CHUNK).unique(return_counts=True)[1]
        for part in rows[order].split(sizes.tolist() or [0]):
            yield part, self.fitter.logits(self.fit.settings, self.images.only(part))

    def _labels(self, trials: Trials) -> Tensor:
        return self.fitter.batches.classes_G[trials.batches_N]


@dataclass(frozen=True)
class Examiner:
    """Puts each set of weights through the same trials: real images among `usable_N`, and the same random draws."""

    task: int
    labels_N: Tensor
    bursts_N: Tensor
    usable_N: Tensor
    num_classes: int
    narrow: int
    """The number of leading features that are the embedding."""
    seed: int
    judges: bool = False
    """Whether the weights may change. Training can favour the newest classes, so the old then need stand-ins."""

    def examine(self, old: Memory, z_ND: Tensor, names: Linear | None) -> Candidate:
        """Fit the head for the task's features `z_ND` and the old memory as it stands under the same weights."""
        statistics, known = old.statistics, len(old.statistics.batches.counts_G)
        memory = old._replace(statistics=statistics.add(z_ND, self.labels_N, self.task, self.bursts_N), names=names)
        fitter = memory.fitter(self.num_classes, self.narrow)
        images = Trials(z_ND, known + self.labels_N.unique(return_inverse=True)[1], self.bursts_N)
        tried_N = self._sample(self.usable_N)
        stand_ins = old.stand_ins(self._generator()) if self.judges and known else None
        trials = old.missing_evidence() | {self.task: images.only(tried_N)}
        fit = from_main(fitter.fit(old.evidence, trials, stand_ins))
        return Candidate(memory._replace(evidence=fit.evidence), fitter, fit, images, tried_N, stand_ins)

    def _sample(self, among_N: Tensor) -> Tensor:
        rows, counts_C = torch.nonzero(among_N)[:, 0], self.labels_N.bincount()
        wanted_C = torch.full_like(counts_C, trials_per_class(int(counts_C.count_nonzero())))
        rows = rows[take_bursts(self.bursts_N[rows], self.labels_N[rows], wanted_C, counts_C, self._generator())]
        limits = (torch.tensor([MAX_TRIALS]), torch.tensor([len(rows)]))
        return rows[take_bursts(self.bursts_N[rows], torch.zeros_like(rows), *limits, self._generator())]

    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)
