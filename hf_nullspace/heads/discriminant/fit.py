"""From class statistics, prompts and trial images to the tensors that `head_scores` reads.

A mean's logit is sharpness · (its score in `metric`) + text_weight · (its class's zero-shot logit).

Shapes: N trial images, C classes, L of them that have images, R means, T tasks, D the features' size.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from hf_nullspace.backbones.head_scores import NEVER, lead, learned_logits, strangeness
from hf_nullspace.backbones.linear import Linear
from hf_nullspace.heads.discriminant.evidence import GRID, SHRINKAGES, Evidence, Settings, grid_losses, sigmoid_through
from hf_nullspace.heads.discriminant.metric import Metric, Trials
from hf_nullspace.heads.discriminant.pooling import pool
from hf_nullspace.heads.discriminant.statistics import ClassStatistics

# A batch counts as at most this many images, so that a large one does not decide alone.
_MAX_EVIDENCE = 100


class Fit(NamedTuple):
    tensors: dict[str, Tensor]
    settings: Settings
    evidence: Evidence


class Fitter:
    """
    Args:
        names: The classes' prompts and then those of the batches' aliases, on the embedding alone.
        narrow: The number of leading features that are the embedding. The rest are used only where they help.
    """

    def __init__(self, statistics: ClassStatistics, names: Linear | None, num_classes: int, narrow: int) -> None:
        self.batches, self.means, self.num_classes = statistics.batches, pool(statistics), num_classes
        self.widths, self.total = (narrow, len(statistics.scatter_DD)), float(self.batches.counts_G.sum())
        self.learned_L, self.columns_R = self.means.classes_R.unique(return_inverse=True)
        self.text = None
        if names:
            prompts_R = self.means.classes_R.where(self.means.aliases_R < 0, num_classes + self.means.aliases_R)
            self.text = Linear(*(part[prompts_R] for part in names)).widened(self.widths[1])
        self._metrics: dict[int, Metric] = {}

    def possible(self, trials: Trials) -> Tensor:
        """Which of the images leave their mean something to compare them with."""
        _, bursts_N, sizes = trials.bursts_N.unique(return_inverse=True, return_counts=True)
        return sizes[bursts_N] < self.means.counts_R[self.means.rows_G[trials.batches_N]]

    def fit(self, evidence: Evidence, trials: dict[int, Trials], stand_ins: Trials | None = None) -> Fit:
        """
        Args:
            trials: New evidence, by the task under which it is kept.
            stand_ins: They have a say in the settings, but are too tame to set the temperature, and are not kept.
        """
        trials = {task: own for task, own in trials.items() if len(own.z_ND)}
        for task, own in trials.items():
            losses_WSAX, weight = self._losses(own)
            evidence = evidence.add(task, weight, self.total, losses_WSAX / weight)
        counts_L = torch.zeros(len(self.learned_L)).index_add(0, self.columns_R, self.means.counts_R)
        others_WSAX = self._losses(stand_ins)[0] if stand_ins and len(stand_ins.z_ND) else None
        settings = evidence.settings(self.total, float((1 / counts_L).mean()), self.text is not None, others_WSAX)

        tensors = self.linear(settings)
        tensors |= {"means": self.means.means_RD, "mean_classes": self.means.classes_R, "radii": self._radii_R}
        offsets_T = self._offsets(tensors, evidence.tasks_T)
        for task, own in trials.items():
            if len((own := own.only(self.possible(own))).z_ND):
                strange_N = strangeness(self._distances(own), self.logits(settings, own), len(self.learned_L))
                strange_N -= offsets_T[evidence.tasks_T == task]
                evidence = evidence.with_strangeness(task, strange_N, float(self._weights(own).sum()))
        if evidence.compared_T.any():
            scale = evidence.familiarity_scale(self.total, offsets_T)
        else:  # no class has two images to compare
            offset = float(self._offsets(tensors, torch.tensor([-1])))
            scale = sigmoid_through(offset + 0.7, offset + 2)
        return Fit(tensors | {"scale": scale}, settings, evidence)

    def logits(self, settings: Settings, trials: Trials) -> Tensor:
        """The trials' logits, each from statistics that leave its burst out."""
        metric, rows_N = self._metric(settings.wide), self.means.rows_G[trials.batches_N]
        logits_NR = metric.left_out(settings.shrinkage, metric.turned(trials.z_ND), rows_N, trials.by_size())
        logits_NR *= settings.sharpness
        if self.text:
            logits_NR.add_(self.text(trials.z_ND), alpha=settings.text_weight)
        logits_NL = self._best_of_class(logits_NR)
        logits_NL -= logits_NL.amax(1, keepdim=True)
        return torch.full((len(rows_N), self.num_classes), NEVER).index_copy_(1, self.learned_L, logits_NL)

    def _losses(self, trials: Trials) -> tuple[Tensor, float]:
        """The trials' summed losses over the whole grid, and the number of images that they stand for."""
        possible_N, weights_N = self.possible(trials), self._weights(trials)
        rows_N = self.means.rows_G[trials.batches_N]
        bursts = [images_BM[possible_N[images_BM[:, 0]]] for images_BM in trials.by_size()]
        text_NR = self.text(trials.z_ND) if self.text else None
        losses_WSAX = torch.empty(GRID)
        for wide in range(len(set(self.widths))):
            metric = self._metric(bool(wide))
            turned_ND = metric.turned(trials.z_ND)
            for index, shrinkage in enumerate(SHRINKAGES):
                # An image with nothing to be compared with scores alike for every mean, and so tries the prompts.
                scores_NR = metric.left_out(shrinkage, turned_ND, rows_N, bursts).mul_(possible_N[:, None])
                scores_NL, text_NL = self._best_of_class(scores_NR), text_NR
                if text_NR is not None and not self._is_plain:  # the prompt of the class's best mean
                    text_NL = self._best_of_class(text_NR.where(scores_NR == scores_NL[:, self.columns_R], NEVER))
                losses_WSAX[wide:, index] = grid_losses(scores_NL, text_NL, self.columns_R[rows_N], weights_N)
        return losses_WSAX, float(weights_N.sum())

    def _weights(self, trials: Trials) -> Tensor:
        batches_N = trials.batches_N
        return self.batches.independent_G[batches_N].clamp(max=_MAX_EVIDENCE) / batches_N.bincount()[batches_N]

    def linear(self, settings: Settings) -> dict[str, Tensor]:
        classes_R, size = self.means.classes_R, self.widths[1]
        weight_RD, bias_R = (
            settings.sharpness * part for part in self._metric(settings.wide).linear(settings.shrinkage)
        )
        weight_RD = torch.nn.functional.pad(weight_RD, (0, size - weight_RD.shape[1]))
        if self.text:
            weight_RD.add_(self.text.weight, alpha=settings.text_weight)
            bias_R.add_(self.text.bias, alpha=settings.text_weight)
        # A softmax ignores what all classes share, and float32 has more digits for the rest without it.
        weight_RD, bias_R = weight_RD.sub_(weight_RD.mean(0)), bias_R - bias_R.mean()

        rows_R = torch.arange(len(classes_R))
        firsts_L = torch.zeros_like(self.learned_L).scatter_reduce(
            0, self.columns_R, rows_R, "amin", include_self=False
        )
        tensors = {
            "weight": torch.zeros(self.num_classes, size).index_copy_(0, self.learned_L, weight_RD[firsts_L]),
            "bias": torch.full((self.num_classes,), NEVER).index_copy_(0, self.learned_L, bias_R[firsts_L]),
        }
        if len(others := rows_R[firsts_L[self.columns_R] != rows_R]):
            tensors |= {
                "other_weight": weight_RD[others],
                "other_bias": bias_R[others],
                "other_classes": classes_R[others],
            }
        return tensors

    @cached_property
    def _radii_R(self) -> Tensor:
        return self.means.spreads_R * (1 + 1 / self.means.counts_R)

    def _distances(self, trials: Trials) -> Tensor:
        """In radii, and from the own mean as it would be without the burst."""
        means, rows_N = self.means, self.means.rows_G[trials.batches_N]
        distances_NR = torch.cdist(trials.z_ND, means.means_RD).square_().div_(self._radii_R)
        for images_BM in trials.by_size():
            own_B1 = rows_N[images_BM[:, :1]]
            residuals_BMD = trials.z_ND[images_BM] - means.means_RD[own_B1]
            rest_B1 = means.counts_R[own_B1] - images_BM.shape[1]
            away_BMD = residuals_BMD + residuals_BMD.sum(1, keepdim=True) / rest_B1[..., None]
            distances_NR[images_BM, own_B1] = away_BMD.square().sum(2) / (means.spreads_R[own_B1] * (1 + 1 / rest_B1))
        return distances_NR

    def _offsets(self, tensors: dict[str, Tensor], tasks_T: Tensor) -> Tensor:
        """Minus the lead of each task's means, or of all if it has none. It moves with the head, as images' do."""
        offsets = []
        for task in tasks_T.tolist():
            own = torch.nonzero(self.batches.tasks_G == task)[:, 0]
            rows = self.means.rows_G[own] if len(own) else self.means.rows_G
            means_BD = self.means.means_RD[rows[:: len(rows) // 32 + 1]]
            offsets.append(-float(lead(learned_logits(means_BD, tensors), len(self.learned_L)).mean()))
        return torch.tensor(offsets)

    @cached_property
    def _is_plain(self) -> bool:
        """Each class has one mean, and they are in order."""
        return self.columns_R.equal(torch.arange(len(self.columns_R)))

    def _best_of_class(self, scores_NR: Tensor) -> Tensor:
        if self._is_plain:
            return scores_NR
        best_NL = scores_NR.new_full((len(scores_NR), len(self.learned_L)), -torch.inf)
        return best_NL.scatter_reduce_(1, self.columns_R.expand_as(scores_NR), scores_NR, "amax")

    def _metric(self, wide: bool) -> Metric:
        if (width := self.widths[wide]) not in self._metrics:
            self._metrics[width] = Metric(self.means.first(width))
        return self._metrics[width]
