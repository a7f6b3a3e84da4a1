"""CLAP4CLIP: continual learning with probabilistic finetuning (Jha, Gong and Yao, NeurIPS 2024).

The backbone is frozen, and exemplars are kept. docs/methods/frozen.md lists the departures.
Shapes: B images, V views of one, C classes, L templates, J samples, D the embedding size.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, softplus

from hf_nullspace.backbones.base import Tensors, Update
from hf_nullspace.backbones.linear import Linear
from hf_nullspace.backbones.task import Task
from hf_nullspace.data.stored import IMAGES, LABELS, without_label
from hf_nullspace.heads.base import Outcome, without_row
from hf_nullspace.heads.exemplars import ExemplarConfig, ExemplarHead, weights_of
from hf_nullspace.heads.stage import Stage
from hf_nullspace.runtime.distributed import from_main
from hf_nullspace.settings import Count, NonNegative


@dataclass(frozen=True)
class CLAP4CLIPConfig(ExemplarConfig):
    flip: bool = True
    """Each training draw of an image is mirrored with probability ½."""
    draws: Count = 20
    """J, the samples of each class's vector in a step."""
    kl_weight: NonNegative = 0.001
    language_weight: NonNegative = 15.0
    balance_epochs: NonNegative = 2.0
    """Of the second stage, which trains all heads on the exemplars."""
    balance_rate: NonNegative = 0.1
    """That stage's learning rate, as a multiple of the one that is set."""


class TaskGaussian(nn.Module):
    """A task's mean and deviation for each of its classes. It starts from the text of all classes so far."""

    def __init__(self, texts_CLD: Tensor) -> None:
        super().__init__()
        size = texts_CLD.shape[2]
        self.mean, self.deviation = nn.Linear(size, size), nn.Linear(size, size)
        variance_CD = texts_CLD.var(1, correction=min(texts_CLD.shape[1] - 1, 1))
        for layer, rows_CD in ((self.mean, texts_CLD.mean(1)), (self.deviation, variance_CD)):
            layer.weight.data = rows_CD.mT @ rows_CD / size

    def forward(self, aligned_CD: Tensor) -> tuple[Tensor, Tensor]:
        return self.mean(aligned_CD), 0.999 * softplus(self.deviation(aligned_CD)) + 0.001


def kl_to_standard(mean_CD: Tensor, deviation_CD: Tensor) -> Tensor:
    return ((mean_CD**2 + deviation_CD**2 - 1) / 2 - deviation_CD.log()).sum(1).mean()


class Model(nn.Module):
    """
    Args:
        texts_CLD: Unit embeddings.
        tasks_C: Each class's task. The classes of a task follow one another.
    """

    texts_CD: Tensor
    apart_CC: Tensor

    def __init__(self, config: CLAP4CLIPConfig, texts_CLD: Tensor, tasks_C: Tensor, scale: float) -> None:
        super().__init__()
        self.settings, self.scale = config, scale
        self.alignment = nn.TransformerDecoderLayer(texts_CLD.shape[2], 1, activation="gelu", batch_first=True)
        tasks, sizes = tasks_C.unique(return_counts=True)
        self.sizes = sizes.tolist()
        self.heads = nn.ModuleDict({str(task): TaskGaussian(texts_CLD) for task in tasks.tolist()})
        self.register_buffer("texts_CD", texts_CLD.mean(1))
        self.register_buffer("apart_CC", tasks_C != tasks_C[:, None])

    def train_stage(self, balancing: bool) -> None:
        """First the alignment layer and the newest head train, and then, when balancing, all heads alone."""
        self.alignment.requires_grad_(not balancing)
        for head in list(self.heads.values())[:-1]:
            head.requires_grad_(balancing)

    def distributions(self, context_BD: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """h_c for all classes, and each task's μ_c and σ_c."""
        queries_CD = normalize(self.texts_CD, dim=1)
        self.alignment.train(self.training and self.alignment.norm1.weight.requires_grad)
        aligned_CD = (
            queries_CD + self.alignment(queries_CD[None], context_BD[None], self.apart_CC, tgt_is_causal=False)[0]
        )
        return aligned_CD, [
            head(part) for head, part in zip(self.heads.values(), aligned_CD.split(self.sizes), strict=True)
        ]

    def forward(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        views_B = torch.randint(features.shape[1], labels.shape, device=labels.device)
        images_BD = features.take_along_dim(views_B[:, None, None], 1)[:, 0]
        aligned_CD, gaussians = self.distributions(images_BD)
        draws, loss = [], images_BD.new_zeros(())
        for head, (mean_CD, deviation_CD), texts_CD in zip(
            self.heads.values(), gaussians, self.texts_CD.split(self.sizes), strict=True
        ):
            draws.append(
                mean_CD + deviation_CD * torch.randn(self.settings.draws, *mean_CD.shape, device=labels.device)
            )
            if next(head.parameters()).requires_grad:
                matching = cross_entropy(
                    texts_CD @ draws[-1].mean(0).mT, torch.arange(len(texts_CD), device=labels.device)
                )
                loss = loss + self.settings.kl_weight * kl_to_standard(mean_CD, deviation_CD)
                loss = loss + self.settings.language_weight * matching
        logits_JCB = (aligned_CD + torch.cat(draws, 1)) @ (self.scale * images_BD).mT
        return {
            "loss": loss + cross_entropy(logits_JCB, labels.expand(len(logits_JCB), -1)),
            "logits": logits_JCB.mean(0).mT,
        }

    @torch.no_grad()
    def head(self, context_BD: Tensor) -> Linear:
        """The exact mean of the sampled logits, s · x · (h_c + μ_c)."""
        aligned_CD, gaussians = self.eval().distributions(context_BD)
        weight_CD = self.scale * (aligned_CD + torch.cat([mean_CD for mean_CD, _ in gaussians]))
        return Linear(weight_CD, weight_CD.new_zeros(len(weight_CD)))


class CLAP4CLIP(ExemplarHead):
    """Class vectors attend to images, and are sampled. The classifier attends to the exemplars, so is one matrix."""

    Config = CLAP4CLIPConfig
    config: CLAP4CLIPConfig

    def stages(self, task: Task) -> Iterator[Stage]:
        config = self.config
        views = [
            images.shared_features() for images in (task.images, *([task.images.mirrored()] if config.flip else []))
        ]
        images_NVD, new_CLD = normalize(torch.stack(views, 1), dim=2), self.template_features(task)
        texts_CLD = self.extended("/texts", normalize(new_CLD, dim=2))
        tasks_C = self.extended("/tasks", torch.full((len(new_CLD),), task.index))

        torch.manual_seed(task.seed)
        model = Model(config, texts_CLD, tasks_C, float(task.backbone.text.logit_scale))
        parts = {"/alignment/": model.alignment, **{f"/heads/{index}/": head for index, head in model.heads.items()}}
        for prefix, module in parts.items():
            self.restore(prefix, module)
        model.train_stage(balancing=False)
        features, labels = self.with_exemplars(images_NVD, task.labels)
        yield Stage(model, labels, features=features)

        generator = task.generator()
        memory = self.exemplars(
            images_NVD, task.labels, lambda rows, n: torch.randperm(len(rows), generator=generator)[:n]
        )
        if task.index and config.balance_epochs:
            model.train_stage(balancing=True)
            rate = config.balance_rate * task.settings["learning_rate"]
            schedule = {"num_train_epochs": config.balance_epochs, "warmup_steps": 0, "learning_rate": rate}
            yield Stage(model, memory[LABELS], features=memory[IMAGES], settings=schedule)
        for prefix, module in parts.items():
            memory |= weights_of(prefix, module.cpu())
        memory |= {"/texts": texts_CLD, "/tasks": tasks_C}
        self._outcome = Outcome(model.cpu().head(memory[IMAGES][:, 0]), memory=memory)

    def fitted(self, task: Task, update: Update) -> Outcome:
        return from_main(self._outcome)

    def without_class(self, class_id: int) -> Tensors:
        return without_row(without_label(self.memory, class_id), class_id, ["/texts", "/tasks"])
