"""What each task's held-out images said of the head's free settings, kept so that it outlives those images.

The settings and the threshold for unknown images are chosen from all tasks' evidence together. So a small task barely
moves them, and a correction, which brings no images, needs none.

Shapes: T tasks; N trial images; C classes, K of them that matter to a trial; Q quantiles; and the grid of settings,
W widths × S shrinkages × A sharpnesses × X text weights.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hf_nullspace.backbones.head_scores import UNKNOWN_BELOW

SHRINKAGES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
# Both grow by one factor, so that a step along both is a change of temperature.
_STEP = 2**0.5
_SHARPNESSES = 0.25 * _STEP ** torch.arange(25, dtype=torch.float64)
_TEXT_WEIGHTS = torch.cat([torch.zeros(1), 0.05 * _STEP ** torch.arange(11, dtype=torch.float64)])
GRID = (2, len(SHRINKAGES), len(_SHARPNESSES), len(_TEXT_WEIGHTS))
_QUANTILES = (torch.arange(100) + 0.5) / 100
# Each trial is scored against the classes that its image and its name favour most, and against a sample of the rest.
_BY_IMAGE, _BY_NAME, _SAMPLED = 12, 4, 8


class Settings(NamedTuple):
    wide: bool
    shrinkage: float
    sharpness: float
    text_weight: float


class Evidence(NamedTuple):
    tasks_T: Tensor
    weights_T: Tensor
    """The number of images that the trials stand for."""
    compared_T: Tensor
    """How many of those had others of their class to be compared with. The rest can only try the prompts."""
    totals_T: Tensor
    """The number of images that the head had in all, at the time."""
    losses_TWSAX: Tensor
    """The trials' mean Brier score under each setting."""
    strangeness_TQ: Tensor
    """Quantiles of the trials' strangeness, less that of their classes' means."""

    @classmethod
    def empty(cls) -> Evidence:
        shapes = [(0,), (0,), (0,), (0, *GRID), (0, len(_QUANTILES))]
        return cls(torch.zeros(0, dtype=torch.long), *(torch.zeros(shape) for shape in shapes))

    def add(self, task: int, weight: float, total: float, losses_WSAX: Tensor) -> Evidence:
        """Its strangeness follows, by `with_strangeness`, once the settings are chosen."""
        added = (torch.tensor(task), *torch.tensor([weight, 0, total]), losses_WSAX, 0 * _QUANTILES)
        return Evidence(*(torch.cat([old, new[None]]) for old, new in zip(self, added, strict=True)))

    def with_strangeness(self, task: int, strange_N: Tensor, weight: float) -> Evidence:
        own_T = self.tasks_T == task
        quantiles_TQ = strange_N.quantile(_QUANTILES).where(own_T[:, None], self.strangeness_TQ)
        return self._replace(compared_T=self.compared_T.masked_fill(own_T, weight), strangeness_TQ=quantiles_TQ)

    def scaled(self, shares_T: Tensor) -> Evidence:
        """With each task's weight cut to this share, and without those that have none left."""
        cut = self._replace(weights_T=self.weights_T * shares_T, compared_T=self.compared_T * shares_T)
        return Evidence(*(part[shares_T > 0] for part in cut))

    def _freshness(self, total: float) -> Tensor:
        """The best settings change as a head gains images, so a task counts less the more have come since."""
        return (self.totals_T / total).clamp(max=1) ** 2

    def settings(self, total: float, scarcity: float, has_text: bool, others_WSAX: Tensor | None = None) -> Settings:
        """Those with the lowest Brier score. Cross-entropy picks worse heads: a few hopeless images rule it.

        Args:
            scarcity: The mean over classes of 1 / n.
            others_WSAX: Further summed losses, which have a say in all but the temperature.
        """
        weights_T = self.weights_T * self._freshness(total)
        losses_WSAX = 2 * torch.tensordot(weights_T, self.losses_TWSAX, 1).double() + _prior(scarcity)
        ranked_WSAX = losses_WSAX if others_WSAX is None else losses_WSAX + 2 * others_WSAX
        ranked_WSAX = ranked_WSAX[..., : None if has_text else 1]
        width, shrinkage, sharp, text = map(int, torch.unravel_index(ranked_WSAX.argmin(), ranked_WSAX.shape))
        table_AX = losses_WSAX[width, shrinkage]
        ray = table_AX[:, 1:].diagonal(text - 1 - sharp) if text else table_AX[:, 0]
        factor = _STEP ** (_lowest_point(ray) - (min(sharp, text - 1) if text else sharp))
        pair = (factor * float(_SHARPNESSES[sharp]), factor * float(_TEXT_WEIGHTS[text]))
        return Settings(bool(width), SHRINKAGES[shrinkage], *pair)

    def familiarity_scale(self, total: float, offsets_T: Tensor) -> Tensor:
        """The slope and offset of a sigmoid that is ½ at the median strangeness, and `UNKNOWN_BELOW` in its tail."""
        values, order = (self.strangeness_TQ + offsets_T[:, None]).flatten().sort()
        weights_T = self.compared_T * self._freshness(total)
        shares = weights_T.repeat_interleave(len(_QUANTILES))[order].cumsum(0) / (weights_T.sum() * len(_QUANTILES))
        median, tail = values[torch.searchsorted(shares[:-1], torch.tensor([0.5, 1 - UNKNOWN_BELOW]))].tolist()
        # A few trials seldom reach into the tail.
        return sigmoid_through(median, max(tail, median + 0.1) + 3 / (2 + float(weights_T.sum())))


def sigmoid_through(median: float, tail: float) -> Tensor:
    slope = math.log(UNKNOWN_BELOW / (1 - UNKNOWN_BELOW)) / (tail - median)
    return torch.tensor([slope, -slope * median])


def brier_scores(logits_NC: Tensor, labels_N: Tensor) -> Tensor:
    """Each image's squared distance between its probabilities and the truth."""
    probabilities_NC = logits_NC.softmax(1)
    return probabilities_NC.square().sum(1) - 2 * probabilities_NC.gather(1, labels_N[:, None])[:, 0] + 1


def grid_losses(scores_NC: Tensor, text_NC: Tensor | None, labels_N: Tensor, weights_N: Tensor) -> Tensor:
    """The weighted sum of the Brier scores of sharpness · scores + text_weight · text, for each pair on the grid.

    The exponential of that sum is a product, so one batched matrix product gives every pair's softmax sums.
    """
    scores_NC = scores_NC - scores_NC.amax(1, keepdim=True)
    text_NC = None if text_NC is None else text_NC - text_NC.amax(1, keepdim=True)
    rivals_NK, stands_for_NK = _rivals(scores_NC, text_NC, labels_N)
    # The floors keep the squares within float64's range, and its arithmetic clear of slow subnormal numbers.
    image_NAK = (_SHARPNESSES[:, None] * scores_NC.gather(1, rivals_NK)[:, None]).clamp_(min=-200).exp_()
    if text_NC is None:
        name_NKX = torch.ones(*rivals_NK.shape, 1, dtype=torch.float64)
    else:
        name_NKX = (text_NC.gather(1, rivals_NK)[..., None] * _TEXT_WEIGHTS).clamp_(min=-150).exp_()
    counted_NKX = name_NKX * stands_for_NK[..., None]
    sums_NAX, own_NAX = image_NAK @ counted_NKX, image_NAK[..., :1] * name_NKX[:, :1]
    losses_NAX = (image_NAK.square_() @ (counted_NKX * name_NKX)).div_(sums_NAX).sub_(own_NAX, alpha=2).div_(sums_NAX)
    return (torch.tensordot(weights_N.double(), losses_NAX, 1) + weights_N.sum()).float().expand(GRID[2:])


def _rivals(scores_NC: Tensor, text_NC: Tensor | None, labels_N: Tensor) -> tuple[Tensor, Tensor]:
    """The classes against which each trial is scored, its own first, and how many classes each stands for."""
    count, size = scores_NC.shape
    priority_NC = scores_NC.clone()  # no score is above 0
    if text_NC is not None:
        priority_NC.scatter_(1, text_NC.topk(min(_BY_NAME, size)).indices, 1.0)
    priority_NC.scatter_(1, labels_N[:, None], 2.0)
    if size <= _BY_IMAGE + _BY_NAME + _SAMPLED:
        return priority_NC.topk(size).indices, torch.ones(count, size)
    near_NK = priority_NC.topk(_BY_IMAGE + _BY_NAME).indices
    rest_NK = (torch.arange(count)[:, None] + torch.arange(_SAMPLED) * size // _SAMPLED) % size
    is_new_NK = (rest_NK[..., None] != near_NK[:, None]).all(2)
    return torch.cat([near_NK, rest_NK], 1), torch.cat([torch.ones(near_NK.shape), is_new_NK * size / _SAMPLED], 1)


def _prior(scarcity: float) -> Tensor:
    """Decides where the trials cannot: when they are all right under any setting, or each class has one image.

    The mean of one image is worth a sharpness of about 6 on its own, and little beside a name that works. The
    constants were chosen on CIFAR-100's and the digits' training images.
    Names and a small shrinkage have to earn their place.
    """
    usual_X = 6 * torch.exp(-8 * scarcity * (_TEXT_WEIGHTS - 0.3).clamp(min=0))
    losses_AX = (_SHARPNESSES[:, None] / usual_X).log().square() / 2 + (_TEXT_WEIGHTS > 0) / 4
    return losses_AX + (torch.tensor(SHRINKAGES)[:, None, None] / 3).log().square() / 8


def _lowest_point(values: Tensor) -> float:
    """The index of the minimum, refined by a parabola: the grid is too coarse for probabilities."""
    index = int(values.argmin())
    if index in (0, len(values) - 1):
        return index
    left, middle, right = values[index - 1 : index + 2].tolist()
    return index + (left - right) / max(2 * (left - 2 * middle + right), 1e-12)
