"""What CLAP4CLIP and PROOF share: prompt templates, and the embeddings of a few images of every class."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product

import torch
from torch import Tensor, nn

from hf_nullspace.backbones.base import Tensors
from hf_nullspace.backbones.task import Task
from hf_nullspace.backbones.text import class_prompt
from hf_nullspace.data.stored import IMAGES, LABELS
from hf_nullspace.errors import require
from hf_nullspace.heads.base import Head
from hf_nullspace.runtime.distributed import from_main
from hf_nullspace.settings import Count

_KINDS = ("", "blurry ", "black and white ", "low contrast ", "high contrast ", "bad ", "good ")
_TEMPLATES = [
    *(f"a {kind}photo of {article} {{}}." for article, kind in product(("a", "the"), _KINDS)),
    *(f"a photo of {article} {size} {{}}." for article, size in product(("a", "the"), ("small", "big"))),
]


@dataclass(frozen=True)
class ExemplarConfig:
    templates: list[str] = field(default_factory=lambda: list(_TEMPLATES))
    """They take the place of the model's `prompt`."""
    per_class: Count = 20
    capacity: Count | None = None
    """The number of exemplars over all classes, in place of `per_class`. Each class keeps at least one."""

    def __post_init__(self) -> None:
        require(self.templates, "templates is empty.")
        for template in self.templates:
            require("{}" in template, f"The template {template!r} has no {{}} for the class name.")


class ExemplarHead(Head):
    config: ExemplarConfig

    def template_features(self, task: Task) -> Tensor:
        """The raw embedding of each new class in each template, on the CPU."""
        first, parts = task.num_old, []
        for template in self.config.templates:
            prompts = [class_prompt(template, name) for name in task.classes]
            parts.append(
                task.images.text_features(task.backbone.text.extended(prompts[:first], prompts[first:])[first:])
            )
        return from_main(torch.stack(parts, 1))

    def with_exemplars(self, features: Tensor, labels_N: Tensor) -> tuple[Tensor, Tensor]:
        return self.extended(IMAGES, features), self.extended(LABELS, labels_N)

    def extended(self, key: str, rows: Tensor) -> Tensor:
        return torch.cat([self.memory.get(key, rows[:0]), rows])

    def exemplars(self, features: Tensor, labels_N: Tensor, choose: Callable[[Tensor, int], Tensor]) -> Tensors:
        """Those of old classes, cut to the front of their lists, and of each new class the rows that `choose` picks."""
        num_classes = int(labels_N.max()) + 1
        quota = max(self.config.capacity // num_classes, 1) if self.config.capacity else self.config.per_class
        first_new = int(labels_N.min())
        features, labels_N = self.with_exemplars(features, labels_N)
        kept = []
        for class_id in range(num_classes):
            rows = torch.nonzero(labels_N == class_id)[:, 0]
            kept.append(rows[:quota] if class_id < first_new else rows[choose(features[rows], min(quota, len(rows)))])
        return {IMAGES: features[torch.cat(kept)], LABELS: labels_N[torch.cat(kept)]}

    def restore(self, prefix: str, module: nn.Module) -> None:
        """Load the module's weights from the memory, if they are there."""
        if state := {key.removeprefix(prefix): t for key, t in self.memory.items() if key.startswith(prefix)}:
            module.load_state_dict(state)


def weights_of(prefix: str, module: nn.Module) -> Tensors:
    return {prefix + key: tensor.clone() for key, tensor in module.state_dict().items()}
