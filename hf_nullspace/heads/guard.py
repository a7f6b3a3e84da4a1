"""Judging a model on its new classes and on old ones whose images are gone.

Drift on old classes can only be estimated from new images. When an update is large the estimate fails, old classes
collapse, and the user has no old image with which to notice. So an update is kept only if it passes here.
"""

from collections.abc import Callable

from torch import Tensor, nn

from hf_nullspace.backbones.base import Update
from hf_nullspace.heads.trials import Candidate

# How far an update must lower the Brier score of held-out images. One that brings less is only a risk.
MIN_GAIN = 0.002
# The most that an update may move the task's images relative to one another, as a share of their spread. The drift's
# fit assumes that directions in which those images do not vary stay as they are, which large updates belie.
_MAX_RESHAPING = 0.5
# The points of accuracy that old classes may lose to an update.
_TOLERANCE = 2.0
# The shares of an update that are tried in turn, before none is kept.
_SHARES = (1.0, 0.5, 0.25)


def improves_on(candidate: Candidate, frozen: Candidate, min_gain: float = MIN_GAIN) -> bool:
    """Whether the update from `frozen` to `candidate` is useful on held-out new images, and safe for earlier tasks."""
    if candidate.new_loss > frozen.new_loss - min_gain:
        return False
    if candidate.old_accuracy is None or frozen.old_accuracy is None:  # there is no earlier task
        return True
    reshaping = ((candidate.z_ND - frozen.z_ND).var(0).sum() / frozen.z_ND.var(0).sum()).sqrt()
    return bool(reshaping <= _MAX_RESHAPING) and candidate.old_accuracy >= frozen.old_accuracy - _TOLERANCE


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
