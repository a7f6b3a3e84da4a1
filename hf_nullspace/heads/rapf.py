"""RAPF: representation adjustment and parameter fusion (Huang, Cao, Lu and Liu, ECCV 2024).

The backbone is frozen, and one matrix W maps its image embeddings. docs/methods/frozen.md lists the departures.
Shapes: C classes, D the embedding size, N samples, P hard pairs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from hf_nullspace.backbones.base import Tensors, Update
from hf_nullspace.backbones.task import Task
from hf_nullspace.heads.base import Head, Outcome, without_row
from hf_nullspace.heads.stage import Stage
from hf_nullspace.runtime.distributed import from_main
from hf_nullspace.settings import Count, NonNegative, Whole

_JITTER = 1e-4
_DECAY_EPOCHS = (4, 10)
_REPLAY_PER_EPOCH, _MAX_REPLAY_RATIO = 2000, 7


@dataclass(frozen=True)
class RAPFConfig:
    replay_classes: Whole | None = None
    """m, the old classes in each step. By default an epoch draws about 2,000 samples and visits every old class."""
    replay_samples: Count = 10
    """q, the samples of each of them."""
    alpha: NonNegative = 0.65
    """An old and a new class are a hard pair if their unit text embeddings are closer than this."""
    margin: float = 0.1
    fusion_bias: NonNegative = 0.7
    """b, the least share of each component of W's change that is kept."""
    shrinkage: bool = True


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


class Replayed:
    """Adds old classes to each batch. Each epoch shuffles them, and each step takes the next m."""

    def __init__(self, config: RAPFConfig, num_old: int, num_images: int) -> None:
        self.config, self.num_old, self._epoch = config, num_old, -1
        # The paper's tasks have 300 images or more. A smaller one would drown in the same replay.
        self.per_epoch = min(_REPLAY_PER_EPOCH, _MAX_REPLAY_RATIO * num_images)

    def __call__(self, batch: Any, epoch: int, steps: int) -> Any:
        if not self.num_old:
            return batch
        if epoch != self._epoch:
            self._epoch, self._order, self._next = epoch, torch.randperm(self.num_old).tolist(), 0
        count = self.config.replay_classes
        if count is None:
            count = max(self.per_epoch // (self.config.replay_samples * steps), math.ceil(self.num_old / steps))
        replayed = tuple(self._order[index % self.num_old] for index in range(self._next, self._next + count))
        self._next += count
        return {**batch, "replayed": replayed}


class RAPF(Head):
    """logit_c = s · n(Wz) · n(e_c). Old classes are replayed as draws from their Gaussians, and stand in no image."""

    Config = RAPFConfig
    config: RAPFConfig

    def stages(self, task: Task) -> Iterator[Stage]:
        z_ND, backbone, num_old = task.images.shared_features(), task.backbone, task.num_old
        with torch.no_grad():
            e_CD = task.images.text_features(task.prompts).to(backbone.device)
            self._names = from_main(backbone.text.linear(e_CD).to("cpu"))
        torch.manual_seed(task.seed)
        size = backbone.size
        start = {
            "/map": nn.Linear(size, size).weight.detach(),
            "/means": z_ND[:0],
            "/factors": torch.zeros(0, size, size),
        }
        self._old = start | self.memory
        texts_CD = normalize(self._names.weight, dim=1)
        self._model = _Model(
            self.config,
            self._old["/map"],
            weight_CD=self._names.weight,
            means_CD=self._old["/means"],
            factors_CDD=self._old["/factors"],
            pairs_P2=hard_pairs(texts_CD[:num_old], texts_CD[num_old:], self.config.alpha) + torch.tensor([0, num_old]),
        )
        replay = Replayed(self.config, num_old, len(z_ND))
        yield Stage(self._model, task.labels, features=z_ND, rate_in=_rate_in, extend=replay)

    def fitted(self, task: Task, update: Update) -> Outcome:
        z_ND, old, map_DD = task.images.shared_features(), self._old, self._model.map_DD.detach().cpu()
        classes = [z_ND[task.labels == class_id] for class_id in range(task.num_old, len(task.classes))]
        factors = [covariance_factor(rows, self.config.shrinkage)[None] for rows in classes]
        memory = {
            "/map": fused(old["/map"], map_DD, self.config.fusion_bias) if task.index else map_DD,
            "/means": torch.cat([old["/means"], *(rows.mean(0, keepdim=True) for rows in classes)]),
            "/factors": torch.cat([old["/factors"], *factors]),
        }
        memory = from_main(memory)
        return Outcome(self._names, {"map": memory["/map"]}, memory, summary={"hard_pairs": len(self._model.pairs_P2)})

    def scores(self, z_BD: Tensor) -> Tensor:
        return super().scores(z_BD @ self.shared["map"].to(z_BD.device).mT if self.shared else z_BD)

    def without_class(self, class_id: int) -> Tensors:
        return without_row(self.memory, class_id, ["/means", "/factors"])


def _rate_in(epoch: int, epochs: float) -> float:
    return 0.1 ** sum(epoch >= milestone for milestone in _DECAY_EPOCHS)
