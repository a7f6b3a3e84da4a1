"""RAPF: representation adjustment and parameter fusion (Huang, Cao, Lu and Liu, ECCV 2024).

The backbone is frozen, and one matrix W maps its image embeddings. docs/methods/frozen.md lists the departures.
Shapes: C classes, D the embedding size, N samples, P hard pairs.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from hf_nullspace.errors import require
from hf_nullspace.methods.base import Method
from hf_nullspace.methods.lesson import FrozenLesson, Outcome
from hf_nullspace.models.head import Head

_JITTER = 1e-4
_DECAY_EPOCHS = (4, 10)
_REPLAY_PER_EPOCH = 2000


@dataclass(frozen=True)
class RAPFConfig:
    replay_classes: int | None = None
    """m, the old classes in each step. By default an epoch draws about 2,000 samples and visits every old class."""
    replay_samples: int = 10
    """q, the samples of each of them."""
    alpha: float = 0.65
    """An old and a new class are a hard pair if their unit text embeddings are closer than this."""
    margin: float = 0.1
    fusion_bias: float = 0.7
    """b, the least share of each component of W's change that is kept."""
    shrinkage: bool = True

    def __post_init__(self) -> None:
        require((self.replay_classes or 0) >= 0, f"replay_classes={self.replay_classes} must not be negative.")
        require(self.replay_samples >= 1, f"replay_samples={self.replay_samples} must be at least 1.")
        require(min(self.alpha, self.fusion_bias) >= 0, "alpha and fusion_bias must not be negative.")


def hard_pairs(old_CD: Tensor, new_CD: Tensor, alpha: float) -> Tensor:
    """Rows of an old and a new class's index, for unit text embeddings closer than α."""
    return torch.nonzero(torch.cdist(old_CD.double(), new_CD.double()) < alpha)


def fused(old_DD: Tensor, new_DD: Tensor, bias: float) -> Tensor:
    """W_old + U (K ⊙ Δ), where Δ = Uᵀ(W − W_old), K = min(1, |Δ| / max|Δ| + b) and U is W_old's left singular basis."""
    basis_DD = torch.linalg.svd(old_DD.double()).U
    change_DD = basis_DD.mT @ (new_DD.double() - old_DD)
    if not change_DD.any():
        return old_DD
    kept_DD = (change_DD.abs() / change_DD.abs().max() + bias).clamp(max=1)
    return (old_DD + basis_DD @ (kept_DD * change_DD)).to(old_DD.dtype)


def covariance_factor(z_ND: Tensor, shrinkage: bool) -> Tensor:
    """The Cholesky factor of a class's covariance plus 1e-4 · I. Shrinkage adds to each entry the mean of its kind."""
    z_ND, identity_DD = z_ND.double(), torch.eye(z_ND.shape[1], dtype=torch.float64)
    covariance_DD = z_ND.mT.cov(correction=min(len(z_ND) - 1, 1)) + _JITTER * identity_DD
    if shrinkage:
        on, off = covariance_DD.diagonal().mean(), covariance_DD[identity_DD == 0].mean()
        covariance_DD = covariance_DD + torch.where(identity_DD == 1, on, off)
    return torch.linalg.cholesky(covariance_DD).float()


class _Model(nn.Module):
    weight_CD: Tensor
    means_CD: Tensor
    factors_CDD: Tensor
    pairs_P2: Tensor

    def __init__(self, config: RAPFConfig, map_DD: Tensor, **buffers: Tensor) -> None:
        super().__init__()
        self.settings, self.map_DD = config, nn.Parameter(map_DD.clone())
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self.hard_classes, self.hard_counts = (part.tolist() for part in self.pairs_P2[:, 0].unique(return_counts=True))

    def forward(self, features: Tensor, labels: Tensor, replayed: tuple[int, ...] = ()) -> dict[str, Tensor]:
        count = self.settings.replay_samples
        features = torch.cat([features, *(self.draw(class_id, count) for class_id in replayed)])
        labels = torch.cat([labels, labels.new_tensor(replayed).repeat_interleave(count)])
        loss = cross_entropy(self.mapped(features) @ self.weight_CD.mT, labels)
        if self.hard_classes:
            draws = [
                self.draw(c, 2 * count * pairs) for c, pairs in zip(self.hard_classes, self.hard_counts, strict=True)
            ]
            old_PD, new_PD = normalize(self.weight_CD, dim=1)[self.pairs_P2.mT]
            leads_PN = self.mapped(torch.cat(draws)).unflatten(0, (len(old_PD), -1)) @ (new_PD - old_PD)[..., None]
            loss = loss + (self.settings.margin + leads_PN).relu().mean()
        return {"loss": loss}

    def mapped(self, z_ND: Tensor) -> Tensor:
        return normalize(z_ND @ self.map_DD.mT, dim=1)

    def draw(self, class_id: int, count: int) -> Tensor:
        noise_ND = torch.randn(count, len(self.map_DD), device=self.map_DD.device)
        return torch.addmm(self.means_CD[class_id], noise_ND, self.factors_CDD[class_id].mT)


class RAPF(Method):
    """logit_c = s · n(Wz) · n(e_c). Old classes are replayed as draws from their Gaussians, and stand in no image."""

    Config = RAPFConfig
    config: RAPFConfig

    def learn(self, lesson: FrozenLesson) -> Outcome:
        z_ND, head = lesson.image_features(), lesson.head()
        size = z_ND.shape[1]
        lesson.seed()
        memory = {
            "/map": nn.Linear(size, size).weight.detach(),
            "/means": z_ND[:0],
            "/factors": torch.zeros(0, size, size),
        }
        memory |= self.memory
        self._num_old, self._epoch = len(memory["/means"]), -1
        texts_CD = normalize(head.weight, dim=1)
        pairs_P2 = hard_pairs(texts_CD[: self._num_old], texts_CD[self._num_old :], self.config.alpha)
        self._num_pairs = len(pairs_P2)
        model = _Model(
            self.config,
            memory["/map"],
            weight_CD=head.weight,
            means_CD=memory["/means"],
            factors_CDD=memory["/factors"],
            pairs_P2=pairs_P2 + torch.tensor([0, self._num_old]),
        )
        lesson.fit(model, z_ND, lesson.labels)

        with lesson.timed():
            classes = [z_ND[lesson.labels == class_id] for class_id in range(self._num_old, lesson.num_classes)]
            factors = [covariance_factor(rows, self.config.shrinkage)[None] for rows in classes]
            map_DD = model.map_DD.detach()
            self.commit(
                {
                    "/map": fused(memory["/map"], map_DD, self.config.fusion_bias) if self.num_tasks else map_DD,
                    "/means": torch.cat([memory["/means"], *(rows.mean(0, keepdim=True) for rows in classes)]),
                    "/factors": torch.cat([memory["/factors"], *factors]),
                }
            )
        return Outcome(head, shared={"map": self.memory["/map"]})

    def loss(self, batch: Any, loss_fn: Callable[[Any], Tensor]) -> Tensor:
        """Each epoch shuffles the old classes, and each step takes the next m of them."""
        if not self._num_old:
            return loss_fn(batch)
        if int(self.progress.epoch) != self._epoch:
            self._epoch, self._order, self._next = int(self.progress.epoch), torch.randperm(self._num_old).tolist(), 0
        count = self.config.replay_classes
        if count is None:
            steps = self.progress.steps
            count = max(_REPLAY_PER_EPOCH // (self.config.replay_samples * steps), math.ceil(self._num_old / steps))
        replayed = tuple(self._order[index % self._num_old] for index in range(self._next, self._next + count))
        self._next += count
        return loss_fn({**batch, "replayed": replayed})

    def rate_in(self, epoch: int, epochs: float) -> float:
        return 0.1 ** sum(epoch >= milestone for milestone in _DECAY_EPOCHS)

    @staticmethod
    def scores(z_BD: Tensor, head: Head, shared: Mapping[str, Tensor]) -> Tensor:
        return head(normalize(z_BD @ shared["map"].mT if shared else z_BD, dim=1))

    def forget_class(self, class_id: int) -> None:
        self.drop_rows(class_id, ["/means", "/factors"])

    def summary(self) -> dict[str, Any]:
        return {"hard_pairs": self._num_pairs}
