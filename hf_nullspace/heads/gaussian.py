"""The Gaussian head in a task: what trains, which share of the update is kept, and the statistics afterwards."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from hf_nullspace.backbones.base import Tensors, Update
from hf_nullspace.backbones.linear import Linear
from hf_nullspace.backbones.task import Task
from hf_nullspace.heads.base import Head, Outcome, without_row
from hf_nullspace.heads.class_statistics import ClassStatistics
from hf_nullspace.heads.guard import Candidate, Examiner, choose_share, hold_out
from hf_nullspace.heads.losses import training_stage
from hf_nullspace.heads.stage import Stage
from hf_nullspace.settings import Whole


@dataclass(frozen=True)
class GaussianConfig:
    loss: Literal["prompts", "all_classes", "prototypes"] = "prompts"
    """What the adapter trains against. `hf_nullspace.heads.losses` has each."""
    guard: bool = False
    """Scale an update down, to nothing if need be, until it is useful and safe. Otherwise it is kept whole."""
    min_images: Whole = 0
    """A task with fewer images does not train the adapter."""


class GaussianHead(Head):
    """Remembers the statistics of its classes, and their prompts' rows."""

    Config = GaussianConfig
    config: GaussianConfig

    def stages(self, task: Task) -> Iterator[Stage]:
        self._prompt_rows = Linear(self.memory["/weight"], self.memory["/bias"]) if "/weight" in self.memory else None
        self._before_ND = _unit_features(task)
        self._old, held_N = self._statistics(self._before_ND.shape[1]), hold_out(task.labels, task.generator())
        self._frozen: Candidate | None = None
        if task.can_train and task.backbone.adapts and len(held_N) >= self.config.min_images and held_N.any():
            # An adapter flatters the images that it trained on, so only the others are evidence.
            self._examiner, names = Examiner(task, held_N), self._names(task)
            self._frozen = self._examiner.examine(self._old, self._before_ND, names)
            means_CD = self._frozen.statistics.means_CD[:, : task.backbone.size]
            yield training_stage(self.config.loss, task, torch.nonzero(~held_N)[:, 0], means_CD, names)

    def fitted(self, task: Task, update: Update) -> Outcome:
        def examine(z_ND: Tensor) -> Candidate:
            return self._examiner.examine(self._old.carried(self._before_ND, z_ND), z_ND, self._names(task))

        kept, chosen, frozen = None, None, self._frozen
        if frozen:
            judge = (lambda candidate: candidate.improves_on(frozen)) if self.config.guard else (lambda candidate: True)
            kept, chosen = choose_share(update, self._before_ND, lambda: _unit_features(task), examine, judge)
        names = self._names(task)
        if not (chosen and frozen):
            everything = Examiner(task, torch.ones_like(task.labels, dtype=torch.bool))
            chosen = frozen = everything.examine(self._old, self._before_ND, names)
        return Outcome(
            chosen.fit.head,
            memory=_stored(chosen.statistics) | _stored(names),
            held_out=chosen.held_out(),
            old_accuracy=chosen.effect_on_old(frozen),
            summary={"update_kept": kept, **chosen.fit.settings},
        )

    def without_class(self, class_id: int) -> Tensors:
        """The class's share of the scatter cannot be told from the others', and stays."""
        return without_row(self.memory, class_id, self.memory.keys() & {"/counts_C", "/means_CD", "/weight", "/bias"})

    def _names(self, task: Task) -> Linear | None:
        if text := task.backbone.text:
            self._prompt_rows = text.embed_names(task.prompts, self._prompt_rows)
        return self._prompt_rows

    def _statistics(self, size: int) -> ClassStatistics:
        if "/counts_C" not in self.memory:
            return ClassStatistics.empty(size)
        return ClassStatistics(*(self.memory[f"/{field}"].double() for field in ClassStatistics._fields))


def _unit_features(task: Task) -> Tensor:
    return nn.functional.normalize(task.images.shared_features(), dim=-1).double()


def _stored(part: ClassStatistics | Linear | None) -> Tensors:
    return {f"/{field}": tensor.float().contiguous() for field, tensor in part._asdict().items()} if part else {}
