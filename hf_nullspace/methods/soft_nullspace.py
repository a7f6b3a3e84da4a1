"""The default method: a soft null-space projector, a Gaussian head, drift correction, and a guard.

It is this package's combination of known parts, not a published method. docs/methods/soft-nullspace.md has it all.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_nullspace.errors import require
from hf_nullspace.methods.base import LayerMethod, Memory
from hf_nullspace.methods.guard import Candidate, Examiner, hold_out
from hf_nullspace.methods.layers import LayerChoice
from hf_nullspace.methods.lesson import Outcome, PretrainedLesson
from hf_nullspace.methods.probe import Probe, recording_inputs
from hf_nullspace.models.class_statistics import ClassStatistics
from hf_nullspace.models.head import Head
from hf_nullspace.runtime.distributed import from_main
from hf_nullspace.subspace.projector import Dense, Moment, Projector

# The shares of an update that the guard tries in turn, before it keeps none.
_SHARES = (1.0, 0.5, 0.25)
# The logit scale for training against class means, where there are no prompts.
_MEAN_SCALE = 20.0


@dataclass(frozen=True)
class SoftNullSpaceConfig(LayerChoice):
    softness: float = 100.0
    """Larger values protect old tasks less."""
    samples: int = 500
    """The number of images whose tokens go into the Gram matrices."""
    min_images: int = 250
    """A task with fewer images does not train the adapters, since the guard could not judge the update."""
    guard: bool = True
    """False keeps every update whole, however harmful. It is there for ablations."""
    project: Moment = "update"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.softness > 0, f"softness={self.softness} must be positive.")
        require(self.samples >= 1, f"samples={self.samples} must be at least 1.")


def soft_projector(gram_II: Tensor, num_classes: int, softness: float) -> Tensor:
    """P = (I + n C / (softness · m))⁻¹, with m the median eigenvalue of C. The scale of C cancels.

    A direction with eigenvalue e keeps the share 1 / (1 + n e / (softness · m)) of its update, so none is ever fully
    blocked. With few images or dead units the median is zero, so m is at least a thousandth of the mean.
    """
    values_I, vectors_II = torch.linalg.eigh(gram_II.double())
    values_I = values_I.clamp(min=0)
    typical = torch.maximum(values_I.median(), 1e-3 * values_I.mean()).clamp(min=1e-30)
    return vectors_II / (1 + num_classes * values_I / (softness * typical)) @ vectors_II.mT


class SoftNullSpace(LayerMethod):
    """Remembers each layer's input Gram matrix and, in a classifier, the class statistics and text head.

    In a plain loop only the projector acts, and each task counts as one class.
    """

    Config = SoftNullSpaceConfig
    config: SoftNullSpaceConfig
    layers: dict[str, Any]

    def before_task(self, model: nn.Module) -> None:
        super().before_task(model)
        others = [name for name, layer in self.layers.items() if not isinstance(layer, nn.Linear)]
        require(not others, f"soft_nullspace protects linear layers only. Freeze or exclude {', '.join(others[:3])}.")

    def protected_layers(self) -> list[str]:
        return [name for name in self.layers if f"{name}/gram" in self.memory]

    def projectors(self, optimizer: torch.optim.Optimizer) -> list[Projector]:
        count = len(self.memory["/counts_C"]) if "/counts_C" in self.memory else self.num_tasks
        names = self.protected_layers()
        matrices = [soft_projector(self.memory[f"{name}/gram"], count, self.config.softness) for name in names]
        pairs = zip(names, from_main(matrices), strict=True)
        return [Projector(self.layers[name].weight, Dense(P), self.config.project) for name, P in pairs]

    def after_task(self, probe: Probe) -> Memory:
        return self._with_grams(probe.input_grams(self.layers, self.config.samples, torch.float32), weight=1)

    def learn(self, lesson: PretrainedLesson) -> Outcome:
        self.before_task(lesson.model)
        with lesson.timed():
            before_ND, grams = self._observe(lesson)
        old, held_N = self._statistics(before_ND.shape[1]), hold_out(lesson.labels, lesson.generator())

        self._kept: float | None = None
        verdict = None
        if lesson.can_train and len(held_N) >= self.config.min_images and held_N.any():
            verdict = self._train_under_guard(lesson, old, before_ND, held_N)
        if verdict:
            chosen, frozen, grams = verdict
        else:
            with lesson.timed():
                chosen = frozen = Examiner(lesson, len(old.counts_C), torch.ones_like(held_N)).examine(old, before_ND)

        self._head_settings = chosen.fit.settings
        memory = self._with_grams(grams, weight=len(lesson.labels.unique()))
        self.commit(memory | _stored(chosen.statistics) | _stored(lesson.text_head()))
        return Outcome(chosen.fit.head, chosen.held_out(), chosen.effect_on_old(frozen))

    def _train_under_guard(
        self, lesson: PretrainedLesson, old: ClassStatistics, before_ND: Tensor, held_N: Tensor
    ) -> tuple[Candidate, Candidate, dict[str, Tensor]] | None:
        """The candidate that passed, the untrained one that it beat, and its Gram matrices; None if none passed."""
        # An adapter flatters the images that it trained on, so only the others are evidence.
        examiner = Examiner(lesson, len(old.counts_C), held_N)

        def examine(after_ND: Tensor) -> Candidate:
            return examiner.examine(old.carried(before_ND, after_ND), after_ND)

        with lesson.timed():
            frozen = examiner.examine(old, before_ND)
        means = None if lesson.text_head() else _mean_head(frozen.statistics.first(lesson.embedding_size))
        lesson.train(torch.nonzero(~held_N)[:, 0], torch.arange(lesson.num_classes), means)
        with lesson.timed():
            trained_ND, grams = self._observe(lesson)
            for self._kept in _SHARES:
                # Embeddings part of the way tell cheaply whether this share is worth another pass over the images.
                candidate = examine(nn.functional.normalize(before_ND.lerp(trained_ND, self._kept), dim=1))
                passes = not self.config.guard or candidate.improves_on(frozen)
                if passes and self._kept < 1:
                    lesson.keep(self._kept)
                    after_ND, grams = self._observe(lesson)
                    candidate = examine(after_ND)
                    passes = candidate.improves_on(frozen)
                if passes:
                    return candidate, frozen, grams
        self._kept = 0.0
        lesson.keep(0.0)
        return None

    def prompt_head(self, head: Head) -> Head:
        return Head(self.memory["/weight"], self.memory["/bias"])

    def forget_class(self, class_id: int) -> None:
        """The class's share of the scatter cannot be told from the others', and stays."""
        self.drop_rows(class_id, self.memory.keys() & {"/counts_C", "/means_CD", "/weight", "/bias"})

    def summary(self) -> dict[str, Any]:
        return {"update_kept": self._kept, **self._head_settings}

    def _observe(self, lesson: PretrainedLesson) -> tuple[Tensor, dict[str, Tensor]]:
        """All embeddings, and from the same pass the layers' Gram matrices on a sample of the images."""
        order_N = torch.randperm(len(lesson.labels), generator=lesson.generator())
        with recording_inputs(self.layers, torch.float32) as recorder:
            sampled = lesson.embed(order_N[: self.config.samples])
        z_ND = torch.cat([sampled, lesson.embed(order_N[self.config.samples :])])[order_N.argsort()]
        return z_ND.double(), recorder.grams()

    def _with_grams(self, grams: dict[str, Tensor], weight: int) -> Memory:
        """The recorder's last row and column stand for a bias, and its corner is the number of tokens."""
        means = {f"{name}/gram": (weight * gram[:-1, :-1] / gram[-1, -1]).float() for name, gram in grams.items()}
        return self.memory | {key: mean_II + self.memory.get(key, 0) for key, mean_II in means.items()}

    def _statistics(self, size: int) -> ClassStatistics:
        if "/counts_C" not in self.memory:
            return ClassStatistics.empty(size)
        return ClassStatistics(*(self.memory[f"/{field}"].double() for field in ClassStatistics._fields))


def _stored(part: ClassStatistics | Head | None) -> Memory:
    return {f"/{field}": tensor.float().contiguous() for field, tensor in part._asdict().items()} if part else {}


def _mean_head(statistics: ClassStatistics) -> Head:
    weight_CD = _MEAN_SCALE * nn.functional.normalize(statistics.means_CD.float(), dim=1)
    return Head(weight_CD, weight_CD.new_zeros(len(weight_CD)))
