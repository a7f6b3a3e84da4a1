"""PROOF: projection fusion (Zhou, Zhang, Wang, Ning, Ye, Zhan and Liu, TPAMI 2025).

The backbone is frozen, and exemplars are kept. docs/methods/frozen.md lists the departures.
Shapes: B images, C classes, L templates, S tokens that all images share, D the embedding size.
"""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy, linear, normalize

from hf_nullspace.backbones.base import Tensors, Update
from hf_nullspace.backbones.conv.layers import Dropout
from hf_nullspace.backbones.linear import Linear
from hf_nullspace.backbones.task import Task
from hf_nullspace.data.stored import without_label
from hf_nullspace.heads.base import Outcome, without_row
from hf_nullspace.heads.exemplars import ExemplarConfig, ExemplarHead, weights_of
from hf_nullspace.heads.stage import Stage
from hf_nullspace.runtime.distributed import from_main

_CONTEXT_PER_TASK = 3
# Scoring holds images × 2 · classes × D numbers.
_MAX_FUSED_TOKENS = 2**14


def herd(z_ND: Tensor, count: int) -> Tensor:
    """Row k is the unused one that brings the mean of the first k closest to the mean of all, among unit vectors."""
    unit_ND = normalize(z_ND.double(), dim=1)
    chosen: list[int] = []
    for k in range(1, count + 1):
        distances_N = (k * unit_ND.mean(0) - unit_ND[chosen].sum(0) - unit_ND).norm(dim=1)
        distances_N[chosen] = math.inf
        chosen.append(int(distances_N.argmin()))
    return torch.tensor(chosen)


class Fusion(nn.Module):
    """One attention layer over an image's token and the shared ones: texts, prototypes and context vectors.

    The shared tokens attend to one another once for all images. An image then takes the share a of a token's
    attention, so that the token's output is (1 − a) times its shared output plus a times the image's value.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(size, size, bias=False) for _ in range(3))
        self.output, self.norm, self.dropout = nn.Linear(size, size), nn.LayerNorm(size), Dropout(0.1)
        for layer in (self.query, self.key, self.value, self.output):
            nn.init.normal_(layer.weight, std=size**-0.5)

    def forward(self, images_BD: Tensor, classes_SD: Tensor, context_SD: Tensor) -> Tensor:
        """x′ · y′_c for all classes and then x′ · p′_c, given their texts and then their prototypes."""
        count, drop = len(images_BD), self.dropout
        tokens = torch.cat([images_BD, classes_SD, context_SD])
        queries = self.query(tokens[: count + len(classes_SD)]) * tokens.shape[1] ** -0.5
        keys, values = self.key(tokens), linear(self.value(tokens), self.output.weight)

        own_B1 = (queries[:count] * keys[:count]).sum(1, keepdim=True)
        weights = drop(torch.cat([own_B1, queries[:count] @ keys[count:].mT], 1).softmax(1))
        fused_BD = self.norm(
            images_BD + drop(weights[:, :1] * values[:count] + weights[:, 1:] @ values[count:] + self.output.bias)
        )

        among_SS = queries[count:] @ keys[count:].mT
        shared_SD = drop(among_SS.softmax(1)) @ values[count:]
        share_BS1 = (keys[:count] @ queries[count:].mT - among_SS.logsumexp(1)).sigmoid()[..., None]
        mixed_BSD = torch.addcmul(self.output.bias, 1 - share_BS1, shared_SD).addcmul_(
            drop(share_BS1), values[:count, None]
        )
        return (self.norm(classes_SD + drop(mixed_BSD)) * fused_BD[:, None]).sum(2)


class SummedProjection(nn.Module):
    """The sum of one linear layer per task, of which only that sum is kept.

    If the old layers train too, all get the same gradient, so their mean moves just as one of them would.
    """

    frozen: Tensor

    def __init__(self, size: int, old: Tensor | None, num_old: int, trains_old: bool) -> None:
        super().__init__()
        layer = nn.Linear(size, size)
        new = torch.cat([layer.weight, layer.bias[:, None]], 1).detach()
        old = torch.zeros_like(new) if old is None else old
        self.copies = num_old + 1 if trains_old else 1
        self.trained = nn.Parameter((old + new) / self.copies if trains_old else new)
        self.register_buffer("frozen", torch.zeros_like(new) if trains_old else old)

    def total(self) -> Tensor:
        """The weight, with the bias as its last column."""
        return self.frozen + (self.copies - 1) * self.trained.detach() + self.trained

    def forward(self, z_BD: Tensor) -> Tensor:
        return affine(z_BD, self.total())


def affine(z_BD: Tensor, matrix: Tensor) -> Tensor:
    return linear(z_BD, matrix[:, :-1], matrix[:, -1])


class Model(nn.Module):
    texts_CD: Tensor
    prototypes_CD: Tensor
    old_context_SD: Tensor

    def __init__(self, memory: Mapping[str, Tensor], num_tasks: int, scale: float) -> None:
        super().__init__()
        size = memory["/prototypes"].shape[1]
        self.image = SummedProjection(size, memory.get("/image"), num_tasks, trains_old=False)
        self.text = SummedProjection(size, memory.get("/text"), num_tasks, trains_old=True)
        self.fusion, self.context_SD = Fusion(size), nn.Parameter(torch.randn(_CONTEXT_PER_TASK, size))
        self.log_scale = nn.Parameter(memory.get("/log_scale", torch.tensor(math.log(scale))).clone())
        self.register_buffer("texts_CD", memory["/texts"][:, 0])
        self.register_buffer("prototypes_CD", memory["/prototypes"])
        self.register_buffer("old_context_SD", memory.get("/context", torch.zeros(0, size)))

    def context(self) -> Tensor:
        return torch.cat([self.old_context_SD, self.context_SD])

    def forward(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        images_BD, prototypes_CD = normalize(self.image(torch.cat([features, self.prototypes_CD])), dim=1).tensor_split(
            [len(labels)]
        )
        texts_CD = normalize(self.text(self.texts_CD), dim=1)
        by_text, by_prototype = self.fusion(images_BD, torch.cat([texts_CD, prototypes_CD]), self.context()).chunk(2, 1)
        pairs_BB, own_B = (
            self.log_scale.exp() * images_BD @ texts_CD[labels].mT,
            torch.arange(len(labels), device=labels.device),
        )
        contrastive = (cross_entropy(pairs_BB, own_B) + cross_entropy(pairs_BB.mT, own_B)) / 2
        return {"loss": cross_entropy(by_text, labels) + cross_entropy(by_prototype, labels) + contrastive}


class PROOF(ExemplarHead):
    """score_c = x · y_c + x′ · y′_c + x′ · p′_c. A row of its head is a class's text y_c and then its prototype."""

    Config = ExemplarConfig

    def stages(self, task: Task) -> Iterator[Stage]:
        z_ND, labels_N = task.images.shared_features(), task.labels
        means = [normalize(z_ND[labels_N == class_id], dim=1).mean(0) for class_id in labels_N.unique()]
        self._by_class = {
            "/texts": self.extended("/texts", self.template_features(task)),
            "/prototypes": self.extended("/prototypes", torch.stack(means)),
        }
        torch.manual_seed(task.seed)
        self._model = Model(self.memory | self._by_class, task.index, float(task.backbone.text.logit_scale))
        self.restore("/fusion/", self._model.fusion)
        features, labels = self.with_exemplars(z_ND, labels_N)
        yield Stage(
            self._model, labels, features=features, rate_in=lambda t, end: (1 + math.cos(math.pi * t / end)) / 2
        )

    @torch.no_grad()
    def fitted(self, task: Task, update: Update) -> Outcome:
        model, by_class = self._model.cpu().eval(), self._by_class
        learned = {"/image": model.image.total(), "/context": model.context(), **weights_of("/fusion/", model.fusion)}
        only_to_learn = {"/text": model.text.total(), "/log_scale": model.log_scale.clone()}
        memory = by_class | learned | only_to_learn | self.exemplars(task.images.shared_features(), task.labels, herd)
        texts_CD = normalize(normalize(model.text(by_class["/texts"]), dim=2).mean(1), dim=1)
        rows = torch.cat([texts_CD, normalize(model.image(by_class["/prototypes"]), dim=1)], 1)
        shared = {key[1:]: tensor for key, tensor in learned.items()}
        return from_main(Outcome(Linear(rows, rows.new_zeros(len(rows))), shared, memory))

    def scores(self, z_BD: Tensor) -> Tensor:
        if not (self.shared and self.linear):  # untrained
            return super().scores(z_BD)
        head, shared = self.linear.to(z_BD.device), {key: tensor.to(z_BD.device) for key, tensor in self.shared.items()}
        with torch.device("meta"):
            fusion = Fusion(z_BD.shape[1]).eval()
        weights = {key: shared[f"fusion/{key}"] for key in fusion.state_dict()}
        images_BD, (texts_CD, prototypes_CD) = affine(z_BD, shared["image"]), head.weight.chunk(2, 1)
        tokens = (torch.cat([texts_CD, prototypes_CD]), shared["context"])
        parts = images_BD.split(max(_MAX_FUSED_TOKENS // len(tokens[0]), 1))
        fused_BS = torch.cat([functional_call(fusion, weights, (part, *tokens)) for part in parts])
        return images_BD @ texts_CD.mT + fused_BS.unflatten(1, (2, -1)).sum(1)

    def without_class(self, class_id: int) -> Tensors:
        return without_row(without_label(self.memory, class_id), class_id, ["/texts", "/prototypes"])
