"""The Gaussian head in a task: what trains, which share of the update is kept, and the statistics afterwards."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from hf_nullspace.backbones import head_scores
from hf_nullspace.backbones.base import Backbone, Tensors, Update
from hf_nullspace.backbones.linear import Linear
from hf_nullspace.backbones.task import Task
from hf_nullspace.heads.base import Head, Outcome
from hf_nullspace.heads.discriminant import edits
from hf_nullspace.heads.discriminant.bursts import find_bursts
from hf_nullspace.heads.discriminant.drift import carried
from hf_nullspace.heads.discriminant.memory import Memory
from hf_nullspace.heads.discriminant.statistics import NO_TASK
from hf_nullspace.heads.guard import MIN_GAIN, choose_share, improves_on
from hf_nullspace.heads.losses import training_stage
from hf_nullspace.heads.stage import Stage
from hf_nullspace.heads.suspects import find_suspects
from hf_nullspace.heads.trials import Candidate, Examiner, hold_out
from hf_nullspace.settings import Fraction, NonNegative, Whole


@dataclass(frozen=True)
class GaussianConfig:
    loss: Literal["prompts", "all_classes", "prototypes"] = "prompts"
    """What the adapter trains against. `hf_nullspace.heads.losses` has each."""
    guard: bool = False
    """Scale an update down, to nothing if need be, until it is useful and safe. Otherwise it is kept whole."""
    min_images: Whole = 0
    """A task with fewer images does not train the adapter."""
    min_gain: NonNegative = 0
    """How far an update must lower the summed Brier score of the held-out images, to which a mistake adds 1 to 2.

    Where the untrained head leaves under four times this, training has nothing to show, and is skipped.
    """
    max_harm: NonNegative | None = None
    """Once a folded update has been kept, later ones need no gain, and may raise that score by this much.

    They are damped, so a few held-out images cannot see what they bring, which is mostly for other tasks' classes.
    """
    token_dropout: Fraction = 0
    """The share of each image's tokens that training against prototypes leaves out, which saves time."""


class GaussianHead(Head):
    """Remembers the statistics of each task's classes, and their prompts' rows."""

    Config = GaussianConfig
    config: GaussianConfig

    def stages(self, task: Task) -> Iterator[Stage]:
        labels_N, backbone = task.labels, task.backbone
        self._old = Memory.read(self.memory, task.num_old, backbone.feature_size)
        self._prompt_rows, self._before_ND = self._old.names, _unit_features(task)
        bursts_N = find_bursts(self._before_ND, task.images.coarse_colours(), labels_N)
        held_N = hold_out(labels_N, bursts_N, task.generator())
        everything_N = torch.ones_like(held_N)
        self._plain = Examiner(
            task.index, labels_N, bursts_N, everything_N, len(task.classes), backbone.size, task.seed
        )
        self._frozen: Candidate | None = None
        if task.can_train and backbone.adapts and len(held_N) >= self.config.min_images and held_N.any():
            # An adapter flatters the images that it trained on, so only the others are evidence.
            self._examiner, names = replace(self._plain, usable_N=held_N, judges=True), self._names(task)
            frozen = self._examiner.examine(self._old, self._before_ND, names)
            if not self.config.guard or frozen.new_loss * int(held_N.sum()) >= 4 * self.config.min_gain:
                self._frozen, rows = frozen, torch.nonzero(~held_N)[:, 0]
                yield training_stage(self.config.loss, task, rows, frozen.means_CD, names, self.config.token_dropout)

    def fitted(self, task: Task, update: Update) -> Outcome:
        def examine(z_ND: Tensor) -> Candidate:
            old = self._old._replace(statistics=carried(self._old.statistics, self._before_ND, z_ND))
            return self._examiner.examine(old, z_ND, self._names(task))

        kept, chosen, frozen = None, None, self._frozen
        if frozen:
            guard = partial(improves_on, frozen=frozen, min_gain=self._min_gain(update))
            judge = guard if self.config.guard else (lambda candidate: True)
            kept, chosen = choose_share(update, self._before_ND, lambda: _unit_features(task), examine, judge)
        examiner = self._examiner if chosen else self._plain
        if not (chosen and frozen):
            chosen = frozen = examiner.examine(self._old, self._before_ND, self._names(task))
        settings = chosen.fit.settings._asdict()
        settings["features"] = chosen.fitter.widths[settings.pop("wide")]
        return replace(
            _outcome(chosen.fit.tensors, chosen.memory),
            held_out=chosen.held_out(examiner.usable_N),
            suspects=find_suspects(frozen, task.labels, self._tensors() if self.linear else None),
            summary={"update_kept": kept, **settings},
        )

    def scores(self, z_BD: Tensor) -> Tensor:
        with torch.autocast(z_BD.device.type, enabled=False):
            return head_scores.class_logits(nn.functional.normalize(z_BD, dim=1), self._tensors(z_BD.device))

    def familiarity(self, z_BD: Tensor) -> Tensor | None:
        if "means" not in self.shared:  # it has no images, or has not changed since format 1
            return None
        with torch.autocast(z_BD.device.type, enabled=False):
            return head_scores.familiarity(nn.functional.normalize(z_BD, dim=1), self._tensors(z_BD.device))

    def removed(self, class_id: int) -> Outcome:
        assert self.linear
        count, size = self.linear.weight.shape
        memory = Memory.read(self.memory, count, size)
        moves: dict[tuple[int, int], int | None] = dict.fromkeys(
            (task, class_id) for task in (NO_TASK, *memory.statistics.batches.tasks_G.tolist())
        )
        kept = [other for other in range(count) if other != class_id]
        # Its labels were not wrong, so the evidence stays whole.
        memory = edits.corrected(memory, edits.Correction(moves, kept))._replace(evidence=memory.evidence)
        return _outcome(edits.without_class(self._tensors(), class_id), memory)

    def with_names(self, backbone: Backbone, prompts: list[str]) -> Outcome:
        return _outcome(self._tensors() if self.linear else _no_rows(backbone), self._remembered(backbone, prompts))

    def corrected(self, backbone: Backbone, prompts: list[str], correction: edits.Correction) -> Outcome:
        """The head refitted to what is left. `prompts` are those of the old classes and then of any new ones."""
        memory = edits.corrected(self._remembered(backbone, prompts), correction)
        if not len(memory.statistics.batches.counts_G):
            return _outcome(_no_rows(backbone), Memory.empty(backbone.feature_size)._replace(names=memory.names))
        fitter = memory.fitter(len(correction.kept), backbone.size)
        fit = fitter.fit(memory.evidence, memory.missing_evidence())
        return _outcome(fit.tensors, memory._replace(evidence=fit.evidence))

    def _min_gain(self, update: Update) -> float:
        """For each held-out image."""
        count = int(self._examiner.usable_N.sum())
        if update.follows_others and self.config.max_harm is not None:
            return -self.config.max_harm / count
        return max(self.config.min_gain / count, MIN_GAIN)

    def _remembered(self, backbone: Backbone, prompts: list[str]) -> Memory:
        memory = Memory.read(self.memory, len(self.linear.bias) if self.linear else 0, backbone.feature_size)
        if backbone.text and len(prompts) > (len(memory.names.bias) if memory.names else 0):
            return memory._replace(names=backbone.text.embed_names(prompts, memory.names))
        return memory

    def _tensors(self, device: torch.device | str = "cpu") -> Tensors:
        assert self.linear
        return {key: tensor.to(device) for key, tensor in (self.linear._asdict() | self.shared).items()}

    def _names(self, task: Task) -> Linear | None:
        if text := task.backbone.text:
            self._prompt_rows = text.embed_names(task.prompts, self._prompt_rows)
        return self._prompt_rows


def _unit_features(task: Task) -> Tensor:
    z_ND = task.images.shared_features()
    return nn.functional.normalize(z_ND, dim=-1, out=z_ND)


def _no_rows(backbone: Backbone) -> Tensors:
    return {"weight": torch.zeros(0, backbone.feature_size), "bias": torch.zeros(0)}


def _outcome(head: Tensors, memory: Memory) -> Outcome:
    head = edits.with_unseen(head, memory)
    return Outcome(Linear(head.pop("weight"), head.pop("bias")), head, memory.tensors())
