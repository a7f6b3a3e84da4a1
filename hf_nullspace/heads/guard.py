"""Judging a model on its new classes and on old ones whose images are gone.

Drift on old classes can only be estimated from new images. When an update is large the estimate fails, old classes
collapse, and the user has no old image with which to notice. So an update is kept only if it passes here.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from hf_nullspace.backbones.base import Update
from hf_nullspace.backbones.linear import Linear
from hf_nullspace.backbones.task import Task
from hf_nullspace.heads.base import Trial
from hf_nullspace.heads.class_statistics import ClassStatistics
from hf_nullspace.heads.gaussian_fit import Fit, brier_scores, fit_gaussian_head
from hf_nullspace.runtime.distributed import from_main

# About this many real images, and as many stand-ins for old ones, are tried. Of over 1,000 classes, only some are.
_TRIALS, _MAX_TRIALS = 1500, 2000
# How far an update must lower the Brier score of held-out images. One that brings less is only a risk.
_MIN_GAIN = 0.002
# The most that an update may move the task's images relative to one another, as a share of their spread. The drift's
# fit assumes that directions in which those images do not vary stay as they are, which large updates belie.
_MAX_RESHAPING = 0.5
# The points of accuracy that old classes may lose to an update.
_TOLERANCE = 2.0
# The shares of an update that are tried in turn, before none is kept.
_SHARES = (1.0, 0.5, 0.25)


def hold_out(labels_N: Tensor, generator: torch.Generator) -> Tensor:
    """A mask of the images that an adapter does not train on: about an eighth of each class, and 50 to 400 in all."""
    share = min(min(max(len(labels_N) / 8, 50), 400) / len(labels_N), 0.5)
    counts_C = labels_N.bincount()
    return _rank_in_class(labels_N, generator) < (counts_C * share).ceil().minimum(counts_C // 2)[labels_N]


@dataclass(frozen=True)
class Candidate:
    """The statistics and the head that go with one set of weights, and how they do on the trials."""

    z_ND: Tensor
    """The embeddings of all the task's images."""
    statistics: ClassStatistics
    fit: Fit
    labels_N: Tensor
    real_N: Tensor
    """True for a real image of this task, false for a stand-in for an old one."""
    num_old: int

    def improves_on(self, frozen: "Candidate") -> bool:
        """Whether the update from `frozen` to this is useful on held-out new images, and safe for old classes."""
        if self._new_loss() > frozen._new_loss() - _MIN_GAIN:
            return False
        if self.real_N.all():  # no old class is without images
            return True
        reshaping = ((self.z_ND - frozen.z_ND).var(0).sum() / frozen.z_ND.var(0).sum()).sqrt()
        return bool(reshaping <= _MAX_RESHAPING) and self._old_accuracy() >= frozen._old_accuracy() - _TOLERANCE

    def held_out(self) -> Trial:
        rows_N = self.real_N & self._informative()
        return Trial(self.labels_N[rows_N], self.fit.logits_NC[rows_N].argmax(1))

    def effect_on_old(self, frozen: "Candidate") -> tuple[float, float] | None:
        """The stand-ins' accuracy among the old classes under the old weights, and among all classes now."""
        if not (~self.real_N & self._informative()).any():
            return None
        return frozen._old_accuracy(self.num_old), self._old_accuracy()

    def _informative(self) -> Tensor:
        return self.statistics.counts_C[self.labels_N] > 1

    def _new_loss(self) -> float:
        return float(brier_scores(self.fit.logits_NC, self.labels_N)[self.real_N].mean())

    def _old_accuracy(self, candidates: int | None = None) -> float:
        """A class of one image cannot be left out of itself, so it counts only if no other can."""
        rows_N = ~self.real_N & self._informative()
        rows_N = rows_N if rows_N.any() else ~self.real_N
        return 100 * float((self.fit.logits_NC[rows_N, :candidates].argmax(1) == self.labels_N[rows_N]).double().mean())


class Examiner:
    """Puts each set of weights through the same trials: real images among `usable_N`, and the same random draws."""

    def __init__(self, task: Task, usable_N: Tensor) -> None:
        self.task, self.num_old = task, task.num_old
        present_C = task.labels.unique()
        usable = torch.nonzero(usable_N)[:, 0]
        rows = usable[_rank_in_class(task.labels[usable], task.generator()) < _per_class(len(present_C))]
        absent_C = torch.nonzero(~torch.isin(torch.arange(task.num_old), present_C))[:, 0]
        self.rows, self.old_labels = (
            trials[torch.randperm(len(trials), generator=task.generator())[:_MAX_TRIALS].sort().values]
            for trials in (rows, absent_C.repeat(_per_class(len(absent_C))))
        )

    def examine(self, old: ClassStatistics, z_ND: Tensor, prompts: Linear | None) -> Candidate:
        """Fit the head for the task's embeddings `z_ND` and the old statistics as they stand under the same weights."""
        statistics, narrow, size = old.add(z_ND, self.task.labels), self.task.backbone.size, z_ND.shape[1]
        # The features beyond the embedding cost accuracy while there are fewer images than features.
        width = size if statistics.degrees >= size else narrow
        trials_ND = z_ND[self.rows, :width]
        if len(self.old_labels):
            trials_ND = torch.cat([trials_ND, old.first(width).sample(self.old_labels, self.task.generator())])
        labels_N = torch.cat([self.task.labels[self.rows], self.old_labels])

        def fit_on(used: int) -> Fit:
            text = Linear(prompts.widened(size).weight[:, :used], prompts.bias) if prompts else None
            fit = fit_gaussian_head(statistics.first(used), text, trials_ND[:, :used], labels_N)
            head = Linear(nn.functional.pad(fit.head.weight, (0, size - used)), fit.head.bias)
            return replace(fit, head=head, settings=fit.settings | {"features": used})

        fit = from_main(min(map(fit_on, sorted({narrow, width})), key=lambda fit: fit.loss))
        real_N = torch.arange(len(labels_N)) < len(self.rows)
        return Candidate(z_ND[:, :narrow], statistics, fit, labels_N, real_N, self.num_old)


def choose_share(
    update: Update,
    before_ND: Tensor,
    embed: Callable[[], Tensor],
    examine: Callable[[Tensor], Candidate],
    passes: Callable[[Candidate], bool],
) -> tuple[float, Candidate | None]:
    """Keep the largest share of the update that passes. Returns it, with its candidate unless it is 0."""
    trained_ND = embed()
    for share in _SHARES:
        # Embeddings part of the way tell cheaply whether this share is worth another pass over the images.
        candidate = examine(nn.functional.normalize(before_ND.lerp(trained_ND, share), dim=1))
        if not passes(candidate):
            continue
        if share < 1:
            update.keep(share)
            candidate = examine(embed())
        if share == 1 or passes(candidate):
            return share, candidate
    update.keep(0.0)
    return 0.0, None


def _per_class(num_classes: int) -> int:
    return min(max(_TRIALS // max(num_classes, 1), 2), 100)


def _rank_in_class(labels_N: Tensor, generator: torch.Generator) -> Tensor:
    """Each image's place in a random order of its own class."""
    shuffled_N = torch.randperm(len(labels_N), generator=generator)
    order_N = shuffled_N[labels_N[shuffled_N].argsort(stable=True)]
    counts_C = labels_N.bincount()
    return order_N.argsort() - (counts_C.cumsum(0) - counts_C)[labels_N]
