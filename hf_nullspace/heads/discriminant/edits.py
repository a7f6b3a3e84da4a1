"""Changes to a Gaussian head that need no images.

Shapes: G batches, C classes, T tasks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_nullspace.backbones.base import Tensors
from hf_nullspace.backbones.head_scores import NEVER
from hf_nullspace.backbones.linear import Linear
from hf_nullspace.errors import require
from hf_nullspace.heads.discriminant.memory import Memory
from hf_nullspace.heads.discriminant.statistics import NO_TASK


class Correction(NamedTuple):
    moves: dict[tuple[int, int], int | None]
    """For a task and a class id, the id of the class that those images get, or None if they are forgotten."""
    kept: list[int]
    """The ids of the classes that are left, in order. Like those in `moves`, new classes' follow the old ones."""
    is_merge: bool = False
    """The old labels were not wrong, so their prompts still describe the images."""


def corrected(memory: Memory, correction: Correction) -> Memory:
    """`memory` must have the prompts of any new classes already."""
    batches, evidence, names, aliases = memory.statistics.batches, memory.evidence, memory.names, memory.aliases
    pairs = list(zip(batches.tasks_G.tolist(), batches.classes_G.tolist(), strict=True))
    staying = set(pairs) - correction.moves.keys()
    require(
        not any((NO_TASK, class_id) in staying for _, class_id in correction.moves.keys() - set(pairs)),
        "An earlier version of the package pooled those images with their class's others, so they cannot be told "
        "apart. Remove the class with `classes --remove`, and learn it again.",
    )
    ids = {old: new for new, old in enumerate(correction.kept)}
    targets = [correction.moves.get(pair, pair[1]) for pair in pairs]
    targets_G = torch.tensor([-1 if target is None else target for target in targets], dtype=torch.long)
    moved_G = targets_G != batches.classes_G

    aliases_G = batches.aliases_G if correction.is_merge else batches.aliases_G.masked_fill(moved_G, -1)
    if correction.is_merge and names:
        named_G, earlier = moved_G & (aliases_G < 0), [aliases] if aliases else []
        aliases_G = aliases_G.where(~named_G, named_G.cumsum(0) - 1 + sum(len(part.bias) for part in earlier))
        aliases = Linear.join([*earlier, _rows(names, batches.classes_G[named_G])])
    used, places_G = torch.cat([aliases_G, torch.tensor([-1])]).unique(return_inverse=True)

    # What a task's trials said under labels that were wrong is no evidence.
    own_TG = (evidence.tasks_T[:, None] == batches.tasks_G) | (evidence.tasks_T[:, None] == NO_TASK)
    shares_T = ((own_TG & ~moved_G).float() @ batches.counts_G) / (own_TG.float() @ batches.counts_G).clamp(min=1)
    classes_G = torch.tensor([ids.get(target, -1) for target in targets_G.tolist()], dtype=torch.long)
    statistics = memory.statistics._replace(batches=batches._replace(classes_G=classes_G, aliases_G=places_G[:-1] - 1))
    return Memory(
        statistics.only(classes_G >= 0),
        evidence.scaled(shares_T),
        names and _rows(names, torch.tensor(correction.kept)),
        _rows(aliases, used[1:]) if aliases and len(used) > 1 else None,
    )


def with_unseen(head: Tensors, memory: Memory) -> Tensors:
    """The head with a row for each of the memory's prompts. The classes that have no images score by those."""
    head = {key: tensor for key, tensor in head.items() if key not in ("name_weight", "name_bias", "unseen")}
    if not memory.names:
        return head
    names = memory.names.widened(head["weight"].shape[1])
    added = len(names.bias) - len(head["bias"])
    unseen = torch.nonzero(memory.statistics.batches.classes_G.bincount(minlength=len(names.bias)) == 0)[:, 0]
    if not len(unseen):
        return head
    return head | {
        "weight": torch.nn.functional.pad(head["weight"], (0, 0, 0, added)),
        "bias": torch.nn.functional.pad(head["bias"], (0, added), value=NEVER),
        "name_weight": names.weight.clone(),
        "name_bias": names.bias.clone(),
        "unseen": unseen,
    }


def without_class(head: Tensors, class_id: int) -> Tensors:
    """The head less a class, with all other logits as they were. `with_unseen` must follow."""
    groups = [
        (torch.arange(len(head["bias"])), None, ("weight", "bias")),
        (head.get("other_classes"), "other_classes", ("other_weight", "other_bias")),
        (head.get("mean_classes"), "mean_classes", ("means", "radii")),
    ]
    left: Tensors = {}
    for ids, ids_key, keys in groups:
        if ids is not None and (kept := ids != class_id).any():
            left |= {key: head[key][kept] for key in keys}
            left |= {ids_key: (ids - (ids > class_id).long())[kept]} if ids_key else {}
    return left | ({"scale": head["scale"]} if "means" in left else {})


def _rows(linear: Linear, rows: Tensor) -> Linear:
    return Linear(linear.weight[rows], linear.bias[rows])
