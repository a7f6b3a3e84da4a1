"""A linear head from class statistics and prompts, whose free settings are chosen by leave-one-out validation.

With Σ′ = Σ + shrinkage · (tr Σ / d) · I, class c's logit is

    sharpness · (−½ ‖z − μ_c‖² + ½ t / n_c) / t + text_weight · text_c(z)

Distances are measured in Σ′, and t is the expected squared distance of an unseen image from its class's true mean.
A mean of n_c images lies t / n_c further from every image than the true one does; without that term a class would
lose by being small. The part that is quadratic in z is the same for all classes, so the head is linear.

Shapes: N trial images, C classes, K of them that matter to a trial, D the embedding size. All in float64, on the CPU.
"""

import math
from dataclasses import dataclass
from functools import partial
from heapq import nsmallest
from itertools import product

import torch
from torch import Tensor

from hf_nullspace.backbones.linear import Linear
from hf_nullspace.heads.class_statistics import ClassStatistics

SHRINKAGES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
SHARPNESSES = tuple(2 ** (step / 2) for step in range(-4, 21))
TEXT_WEIGHTS = (0.0, 0.05, 0.1, 0.2, 0.3, 0.45, 0.65, 0.9, 1.2)
_FINE_STEPS = tuple(2 ** (step / 16) for step in range(-4, 5))

# A class counts as at most this many images, so that a large one does not decide alone.
_MAX_EVIDENCE = 200
# The grid is searched on this many classes for each trial, and only its best few settings on all classes.
_MAX_RIVALS, _SHORTLIST = 32, 5


@dataclass(frozen=True)
class Fit:
    head: Linear
    logits_NC: Tensor
    """The trial images' logits, each from statistics that leave that image out."""
    settings: dict[str, float]
    loss: float
    """What the settings were chosen to lower."""


class Metric:
    """Distances in Σ′, for one shrinkage."""

    def __init__(self, statistics: ClassStatistics, eigen: tuple[Tensor, Tensor], shrinkage: float) -> None:
        self.statistics = statistics
        values_D, vectors_DD = eigen
        degrees = statistics.degrees.clamp(min=1)
        # With one image a class, or only copies, Σ is zero. Half the spread of the means then stands in for it.
        between = statistics.means_CD.var(0, correction=0).mean()
        variance = values_D.mean() if values_D.mean() > 1e-6 * between + 1e-14 else between / 2 + 1e-8
        self.whitening_DD = vectors_DD / (values_D + shrinkage * variance).sqrt()
        self.means_CD = statistics.means_CD @ self.whitening_DD
        # Σ fits the images that it came from. Generalised cross-validation gives the distance of others.
        seen = (values_D / (values_D + shrinkage * variance)).sum()
        self.unseen_distance = seen / (1 - seen / degrees) if variance == values_D.mean() else len(values_D) / shrinkage

    def head(self) -> Linear:
        t = self.unseen_distance
        bias_C = (t / self.statistics.counts_C - self.means_CD.square().sum(1)) / (2 * t)
        return Linear(self.means_CD @ self.whitening_DD.mT / t, bias_C)

    def left_out_scores(self, z_ND: Tensor, labels_N: Tensor) -> Tensor:
        """Each image's scores after taking it out of its class's mean and, by Sherman-Morrison, out of Σ.

        The only image of its class leaves nothing to compare with, and scores 0 for every class.
        """
        counts_C, t = self.statistics.counts_C, self.unseen_distance
        z_ND, counts_N1 = z_ND @ self.whitening_DD, counts_C[labels_N, None]
        others_N1 = (counts_N1 - 1).clamp(min=1)
        residual_ND = z_ND - self.means_CD[labels_N]
        length_N1 = residual_ND.square().sum(1, keepdim=True)
        share_N1 = counts_N1 / others_N1 / self.statistics.degrees.clamp(min=1)
        boost_N1 = 1 / (1 - share_N1 * length_N1).clamp(min=1e-9)

        along_NC = (residual_ND * z_ND).sum(1, keepdim=True) - residual_ND @ self.means_CD.mT
        distances_NC = (
            torch.cdist(z_ND, self.means_CD).square() + share_N1 * boost_N1 * along_NC.square() - t / counts_C
        )
        own_N1 = (counts_N1 / others_N1).square() * length_N1 * boost_N1 - t / others_N1
        return distances_NC.scatter(1, labels_N[:, None], own_N1) / (-2 * t) * (counts_N1 > 1)


def brier_scores(logits_NC: Tensor, labels_N: Tensor) -> Tensor:
    """Each image's squared distance between its probabilities and the truth."""
    probabilities_NC = logits_NC.softmax(1)
    return probabilities_NC.square().sum(1) - 2 * probabilities_NC.gather(1, labels_N[:, None])[:, 0] + 1


def _prior_loss(sharpness: float, text_weight: float, scarcity: float) -> float:
    """Decides where the trials cannot: when they are all right under any setting, or each class has one image.

    The mean of one image is worth a sharpness of about 6 on its own, and little beside a name that works. The
    constants were chosen on CIFAR-100's and the digits' training images.

    Args:
        scarcity: The mean over classes of 1 / n_c.
    """
    usual = 6 * math.exp(-8 * scarcity * max(text_weight - 0.3, 0))
    return math.log(sharpness / usual) ** 2 / 2


def _rivals(scores_NC: Tensor, text_NC: Tensor, labels_N: Tensor) -> Tensor:
    """Each trial's own class first, and then those that its image or their names favour most."""
    count = min(_MAX_RIVALS, scores_NC.shape[1])
    priority_NC = scores_NC.scatter(1, text_NC.topk(count // 4).indices, 1.0)  # no score is above 0
    return priority_NC.scatter_(1, labels_N[:, None], 2.0).topk(count).indices


def fit_gaussian_head(statistics: ClassStatistics, text: Linear | None, z_ND: Tensor, labels_N: Tensor) -> Fit:
    """The head with the lowest leave-one-out Brier score on trial images, which must be in the statistics.

    That also sets the temperature, so its softmax is usable as probabilities. Cross-entropy would do that too,
    but a few hopeless images weigh so much in it that it picks less accurate heads.
    """
    counts_C = statistics.counts_C
    trials_C = labels_N.bincount(minlength=len(counts_C))
    weights_N = (counts_C.clamp(max=_MAX_EVIDENCE) / trials_C).clamp(max=1)[labels_N].float()
    scarcity = float((1 / counts_C).mean())
    values_D, vectors_DD = torch.linalg.eigh(statistics.covariance_DD)
    text = text.to(torch.float64) if text else None
    text_NC = text(z_ND).float() if text else torch.zeros(len(z_ND), len(counts_C))

    def loss(scores_NK: Tensor, text_NK: Tensor, truth_N: Tensor, pair: tuple[float, float]) -> float:
        losses_N = brier_scores(pair[0] * scores_NK + pair[1] * text_NK, truth_N)
        return 2 * float(losses_N @ weights_N) + _prior_loss(*pair, scarcity)

    def best_for(shrinkage: float) -> Fit:
        metric = Metric(statistics, (values_D.clamp(min=0), vectors_DD), shrinkage)
        scores_NC = metric.left_out_scores(z_ND, labels_N)
        scores_NC = (scores_NC - scores_NC.amax(1, keepdim=True)).float()

        rivals_NK = _rivals(scores_NC, text_NC, labels_N)
        quick = partial(loss, scores_NC.gather(1, rivals_NK), text_NC.gather(1, rivals_NK), labels_N * 0)
        exact = partial(loss, scores_NC, text_NC, labels_N)
        shortlist = nsmallest(_SHORTLIST, product(SHARPNESSES, TEXT_WEIGHTS if text else [0.0]), key=quick)
        best = sharpness, text_weight = min(shortlist, key=exact)
        weight_CD, bias_C = (sharpness * part for part in metric.head())
        if text:
            weight_CD, bias_C = weight_CD + text_weight * text.weight, bias_C + text_weight * text.bias
        # A softmax ignores what all classes share, and float32 has more digits for the rest without it.
        head = Linear(weight_CD - weight_CD.mean(0), bias_C - bias_C.mean()).to(torch.float32)
        settings = {"shrinkage": shrinkage, "sharpness": sharpness, "text_weight": text_weight}
        return Fit(head, sharpness * scores_NC + text_weight * text_NC, settings, exact(best))

    fit = min(map(best_for, reversed(SHRINKAGES)), key=lambda fit: fit.loss)
    # The grid's steps are fine enough to rank classes, but too coarse for probabilities.
    factor = min(_FINE_STEPS, key=lambda step: float(brier_scores(step * fit.logits_NC, labels_N) @ weights_N))
    head = Linear(factor * fit.head.weight, factor * fit.head.bias)
    return Fit(head, factor * fit.logits_NC, fit.settings | {"temperature": 1 / factor}, fit.loss)
