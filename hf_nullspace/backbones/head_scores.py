"""What a linear head says of unit features. Exports copy or trace this file, so it imports nothing but torch.

A head is a mapping of tensors. Only the first two are always there.

    weight, bias                              each class's first mean, as a row of a linear layer
    other_weight, other_bias, other_classes   the further means of classes that have several, and their class ids
    name_weight, name_bias, unseen            every class's prompt, and the ids of those that have no images
    means, mean_classes, radii, scale         each mean, its class, its images' squared distance; the familiarity map

Shapes: B images, C classes, R means, D the features' size.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import linear

UNKNOWN_BELOW = 0.05
"""The familiarity under which an image is unknown. So it is also the share of familiar images that are taken for so."""
CLASS_IDS = ("other_classes", "unseen", "mean_classes")
NEVER = -1e4
"""The logit of a class that has no mean."""
# The best class's lead is taken over the mean of this many rivals.
_RIVALS = 6
# The log of the squared distance, in radii, counts little up to _FAR, where few of a class's images lie, and then much.
_NEAR_SLOPE, _FAR, _FAR_SLOPE = 0.4, 0.3, 3.0


def class_logits(z_BD: Tensor, head: Mapping[str, Tensor]) -> Tensor:
    """A class scores as its best mean does. One with no images gets its zero-shot probability among all the names."""
    logits_BC = learned_logits(z_BD, head)
    if "unseen" not in head:
        return logits_BC
    names_BC, unseen = linear(z_BD, head["name_weight"], head["name_bias"]), head["unseen"]
    learned_B1 = names_BC.index_fill(1, unseen, NEVER).logsumexp(1, keepdim=True)
    return (logits_BC.log_softmax(1) + learned_B1).index_copy(1, unseen, names_BC[:, unseen])


def familiarity(z_BD: Tensor, head: Mapping[str, Tensor]) -> Tensor:
    """From 0 to 1: about the share of the learned classes' images that are stranger than each of these."""
    means_RD = head["means"]
    distances_BR = z_BD.square().sum(1, keepdim=True) - 2 * z_BD @ means_RD.T + means_RD.square().sum(1)
    learned = head["bias"].shape[0] - (head["unseen"].shape[0] if "unseen" in head else 0)
    strange_B = strangeness(distances_BR / head["radii"], learned_logits(z_BD, head), learned)
    return torch.sigmoid(head["scale"][0] * strange_B + head["scale"][1])


def learned_logits(z_BD: Tensor, head: Mapping[str, Tensor]) -> Tensor:
    logits_BC = linear(z_BD, head["weight"], head["bias"])
    if "other_classes" not in head:
        return logits_BC
    others = linear(z_BD, head["other_weight"], head["other_bias"])
    return logits_BC.scatter_reduce(1, head["other_classes"].expand_as(others), others, "amax")


def strangeness(distances_BR: Tensor, logits_BC: Tensor, learned: int) -> Tensor:
    """Distance tells a car from birds. An unseen bird lies as near as a known one, but no class leads for it."""
    far_B = distances_BR.amin(1).clamp(min=0.1).log()
    return _NEAR_SLOPE * far_B + _FAR_SLOPE * (far_B - _FAR).relu() - lead(logits_BC, learned)


def lead(logits_BC: Tensor, learned: int) -> Tensor:
    best_BK = logits_BC.topk(min(_RIVALS + 1, learned)).values
    return (1 + best_BK[:, 0] - best_BK.mean(1)).log()
