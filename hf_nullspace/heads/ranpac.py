"""RanPAC (McDonnell and others, 2023): an adapter trained on the first task, and ridge regression on random features.

    h = relu(z W)          G = Σ hᵀ h          C = Σ hᵀ y          scores = h (G + λ I)⁻¹ C

Shapes: N images, D the embedding size, M random features, K the rank of G, C classes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hf_nullspace.backbones.base import Tensors, Update
from hf_nullspace.backbones.linear import Linear
from hf_nullspace.backbones.task import Task
from hf_nullspace.heads.base import Head, Outcome, Trial, without_row
from hf_nullspace.heads.losses import training_stage
from hf_nullspace.heads.stage import Stage
from hf_nullspace.runtime.distributed import from_main
from hf_nullspace.settings import Count

_RIDGES = tuple(10.0**power for power in range(-8, 9))
_SHARPNESSES = tuple(2 ** (step / 2) for step in range(2, 13))
_CHUNK = 4096


@dataclass(frozen=True)
class RanPACConfig:
    features: Count = 10_000
    """M. The memory grows to M² numbers."""


class Sums(NamedTuple):
    """G = Rᵀ R and C = Rᵀ Tᵀ, where the rows of R are orthogonal. That is small while there are few images."""

    rows_KM: Tensor
    targets_CK: Tensor

    def add(self, h_NM: Tensor, labels_N: Tensor, num_classes: int) -> Sums:
        old_CK = nn.functional.pad(self.targets_CK, (0, 0, 0, num_classes - len(self.targets_CK)))
        targets_CK = torch.cat([old_CK, nn.functional.one_hot(labels_N, num_classes).mT], 1).double()
        rows_KM = torch.cat([self.rows_KM, h_NM])
        if wide := len(rows_KM) < rows_KM.shape[1]:
            values, vectors = torch.linalg.eigh(rows_KM.double() @ rows_KM.double().mT)
        else:
            values, vectors = torch.linalg.eigh(sum(part.mT @ part for part in _chunks(rows_KM)))
        kept = values > 1e-12 * values[-1]  # float32 rows cannot tell the others from zero
        vectors, roots_K = vectors[:, kept], values[kept].sqrt()
        if wide:
            return Sums((vectors.mT @ rows_KM.double()).float(), (targets_CK @ vectors).float())
        sums_CM = sum(t.mT @ part for t, part in zip(_chunks(targets_CK.mT), _chunks(rows_KM), strict=True))
        return Sums((vectors * roots_K).mT.float().contiguous(), (sums_CM @ vectors / roots_K).float())

    def solve(self, ridge: float) -> Tensor:
        """((G + λ I)⁻¹ C)ᵀ."""
        return self.targets_CK / (torch.linalg.vector_norm(self.rows_KM, dim=1).square() + ridge) @ self.rows_KM


class RanPAC(Head):
    Config = RanPACConfig
    config: RanPACConfig

    def stages(self, task: Task) -> Iterator[Stage]:
        if _trains(task):
            z_ND = nn.functional.normalize(task.images.shared_features(), dim=1)
            sums_CD = z_ND.new_zeros(len(task.classes), z_ND.shape[1]).index_add(0, task.labels, z_ND)
            rows = torch.arange(len(z_ND))
            yield training_stage("prototypes", task, rows, sums_CD / task.labels.bincount()[:, None], None)

    def fitted(self, task: Task, update: Update) -> Outcome:
        """As in the paper, the λ wins whose fit to four fifths of the task has the least squared error on the rest."""
        z_ND, count = task.images.shared_features(), len(task.classes)
        device = task.backbone.device if task.backbone.device.type == "cuda" else "cpu"  # it needs float64
        drawn = {"projection": torch.randn(z_ND.shape[1], self.config.features, generator=task.generator())}
        shared = self.shared or drawn
        h_NM, labels_N = (z_ND.to(device) @ shared["projection"].to(device)).relu_(), task.labels.to(device)
        empty = {"/rows_KM": torch.zeros(0, h_NM.shape[1]), "/targets_CK": torch.zeros(0, 0)}
        old = Sums(*((self.memory or empty)[key].to(device) for key in empty))

        order = torch.randperm(len(labels_N), generator=task.generator())
        held, rest = order.tensor_split([len(order) // 5])
        ridge, sharpness, trial = float(h_NM.square().sum(1).mean()) / 100, 10.0, None
        if len(held):
            most, truth_NC = old.add(h_NM[rest], labels_N[rest], count), nn.functional.one_hot(labels_N[held], count)
            scores = {ridge: h_NM[held] @ most.solve(ridge).mT for ridge in _RIDGES}
            ridge = min(scores, key=lambda ridge: float((scores[ridge] - truth_NC).square().sum()))
            # The paper needs only the order of the scores. One factor makes their softmax usable as probabilities.
            sharpness = min(_SHARPNESSES, key=lambda s: float(((s * scores[ridge]).softmax(1) - truth_NC).norm()))
            trial = Trial(task.labels[held], scores[ridge].argmax(1).cpu())
        sums = old.add(h_NM, labels_N, count)
        linear = Linear(sharpness * sums.solve(ridge).cpu(), torch.zeros(count))
        memory = {key: tensor.cpu() for key, tensor in zip(empty, sums, strict=True)}
        outcome = Outcome(from_main(linear), shared, memory, summary={"ridge": ridge})
        # An adapter that trains has seen the held-out images too.
        return outcome if _trains(task) else replace(outcome, held_out=trial)

    def scores(self, z_BD: Tensor) -> Tensor:
        if not (self.shared and self.linear):  # untrained, as for a run's zero-shot accuracy
            return super().scores(z_BD)
        projection = Linear(self.shared["projection"].mT, torch.zeros(self.linear.weight.shape[1]))
        return self.linear.to(z_BD.device)(projection.to(z_BD.device)(z_BD).relu())

    def without_class(self, class_id: int) -> Tensors:
        """The class's share of G cannot be told from the others', and stays."""
        return without_row(self.memory, class_id, ["/targets_CK"])


def _trains(task: Task) -> bool:
    return task.index == 0 and task.can_train and task.backbone.adapts


def _chunks(rows_KM: Tensor) -> Iterator[Tensor]:
    return (part.double() for part in rows_KM.split(_CHUNK))
