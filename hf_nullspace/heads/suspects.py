"""The images of a task whose labels look wrong.

Shapes: B or N images, C classes.
"""

import torch
from torch import Tensor

from hf_nullspace.backbones.base import Tensors
from hf_nullspace.backbones.head_scores import UNKNOWN_BELOW, class_logits, familiarity
from hf_nullspace.heads.base import Suspect
from hf_nullspace.heads.trials import Candidate

# Another class must have at least this probability, and the image's own label at most that.
_SURE, _DOUBTED = 0.5, 0.003


def find_suspects(candidate: Candidate, labels_N: Tensor, old_head: Tensors | None) -> list[Suspect]:
    """Surest first. The candidate's weights must not have trained on the images.

    Left out, a stray image stands out from its class. A whole folder under the wrong name does not, since its images
    vouch for each other. So the head from before the task judges the familiar images of its own classes too.
    """
    found: dict[int, Suspect] = {}
    if old_head and "means" in old_head:
        known_N = torch.isin(labels_N, old_head["mean_classes"])
        for rows in torch.nonzero(known_N)[:, 0].split(1024):
            z_BD = candidate.images.z_ND[rows]
            familiar_B = familiarity(z_BD, old_head) >= UNKNOWN_BELOW
            found |= _doubted(rows[familiar_B], class_logits(z_BD[familiar_B], old_head), labels_N)
    for rows, logits_BC in candidate.left_out(torch.ones_like(labels_N, dtype=torch.bool)):
        found |= _doubted(rows, logits_BC, labels_N)
    return sorted(found.values(), key=lambda suspect: (-suspect.probability, suspect.row))


def _doubted(rows: Tensor, logits_BC: Tensor, labels_N: Tensor) -> dict[int, Suspect]:
    probabilities_BC = logits_BC.softmax(1)
    best_B, classes_B = probabilities_BC.max(1)
    wrong_B = (best_B >= _SURE) & (probabilities_BC.gather(1, labels_N[rows, None])[:, 0] <= _DOUBTED)
    columns = (part[wrong_B].tolist() for part in (rows, classes_B, best_B))
    return {suspect.row: suspect for suspect in map(Suspect, *columns, strict=True)}
