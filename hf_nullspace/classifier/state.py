"""Everything that a classifier has learned, as one value that can be kept, edited and written out."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from hf_nullspace.backbones.base import Blueprint, Tensors
from hf_nullspace.backbones.images import Images
from hf_nullspace.backbones.linear import Linear
from hf_nullspace.backbones.task_scaling import is_scaling
from hf_nullspace.classifier.history import History
from hf_nullspace.classifier.learned_images import LearnedImages
from hf_nullspace.classifier.parts import create_parts
from hf_nullspace.data.names import class_key, require_few_enough
from hf_nullspace.data.stored import count_stored
from hf_nullspace.errors import require, unknown
from hf_nullspace.heads import head_class
from hf_nullspace.heads.base import Head, Outcome, without_row
from hf_nullspace.registry import HEADS, HeadInfo, with_defaults
from hf_nullspace.rules.base import Rule

HEAD_MEMORY, _BACKBONE_MEMORY = "@head", "@backbone/"
"""What the keys of those parts' memories start with. All others are the rule's."""


@dataclass(frozen=True)
class Result:
    """An accuracy that was measured on the model as it stands."""

    dataset: str
    accuracy: float
    num_images: int


@dataclass(frozen=True)
class Manifest(Blueprint):
    """All of a model that is not a tensor, apart from its network's config."""

    method: str
    method_args: dict[str, Any]
    settings: dict[str, Any]
    classes: list[str] = field(default_factory=list)
    """Names by id. Learning never changes an id."""
    prompts: list[str] = field(default_factory=list)
    """The text that stands for each class."""
    tasks: list[list[str]] = field(default_factory=list)
    head_only_tasks: list[int] = field(default_factory=list)
    """The tasks that are known to have left the backbone's weights as they were."""
    results: list[Result] = field(default_factory=list)
    stored_images: int = 0
    withheld_images: int = 0
    """The stored images that an upload left behind, without which the method cannot go on learning."""
    memory_bytes: int = 0
    last_command: str = ""
    """A digest of the data and flags of the `learn` command that made this state, if one did."""

    def require_consistent(self) -> None:
        """For one that was read from a file."""
        self.base_model.require_safe()
        with_defaults(self.method, self.base_model.model_type, {"adapter": self.model.adapter, "head": self.model.head})
        create_parts(self.method, self.model.head, self.method_args)
        require_few_enough(len(self.classes))
        require(len(self.classes) == len(self.prompts), f"{len(self.classes)} classes, {len(self.prompts)} prompts.")
        require(len(set(map(class_key, self.classes))) == len(self.classes), "two classes have one name.")
        in_tasks = [name for task in self.tasks for name in task]
        same = in_tasks == self.classes if self.head.needs_task else set(in_tasks) == set(self.classes)
        require(same, "its tasks do not have its classes.")
        require(all(math.isfinite(result.accuracy) for result in self.results), "an accuracy is not finite.")

    @property
    def head(self) -> HeadInfo:
        return HEADS[self.model.head]

    @property
    def task_sizes(self) -> list[int]:
        return [len(task) for task in self.tasks]

    @property
    def class_tasks(self) -> list[int]:
        """For each class id, the last task that had the class."""
        last = {name: index for index, task in enumerate(self.tasks) for name in task}
        return [last[name] for name in self.classes]

    def class_id(self, name: str) -> int:
        keys = [class_key(known) for known in self.classes]
        if class_key(name) not in keys:
            raise unknown("class", name, self.classes)
        return keys.index(class_key(name))


@dataclass(frozen=True)
class ModelState:
    """Its tensors are on the CPU, and nothing changes them in place."""

    manifest: Manifest
    config: Any
    """A PEFT config, a conv net's, or None where nothing in the backbone trains."""
    weights: dict[str, Tensor]
    """The adapter's, or a conv net's trunk."""
    head: dict[str, Tensor]
    """Empty until there is a class."""
    memory: Callable[[], Tensors]
    """What the parts need to go on learning. It is a function, so that predicting need not download it."""
    shared: dict[str, Tensor] = field(default_factory=dict)
    """The part of the head that belongs to no one class."""
    learned_images: Callable[[], LearnedImages] = LearnedImages.empty
    history: History = field(default_factory=History, compare=False)

    @property
    def differs_by_task(self) -> bool:
        return self.manifest.head.needs_task or any(map(is_scaling, self.weights))

    def rule(self) -> Rule:
        rule = self._parts()[0]
        rule.load_state_dict({key: tensor for key, tensor in self.memory().items() if not key.startswith("@")})
        return rule

    def open_head(self) -> Head:
        kind, linear = head_class(self.manifest.model.head), Linear(**self.head) if self.head else None
        return kind(self._parts()[1], linear, self.shared, lambda: self._memory_under(HEAD_MEMORY))

    def backbone_memory(self) -> Tensors:
        return self._memory_under(_BACKBONE_MEMORY)

    def with_memory(self, rule: Rule, head: Tensors, backbone: Tensors) -> ModelState:
        own = {HEAD_MEMORY + key: t for key, t in head.items()} | {
            _BACKBONE_MEMORY + key: t for key, t in backbone.items()
        }
        size, memory = sum(tensor.nbytes for tensor in (rule.memory | own).values()), rule.state_dict() | own
        manifest = replace(self.manifest, memory_bytes=size, stored_images=count_stored(rule.memory | head))
        return replace(self, manifest=manifest, memory=lambda: memory)

    def logits(
        self, images: Images, rows: Tensor | None = None, tasks_B: Tensor | None = None, sizes: list[int] | None = None
    ) -> Tensor:
        """By class id, on the CPU, of images that a backbone with these weights has read.

        Args:
            tasks_B: Each image's task, for a head that needs it.
            sizes: As for `Head.scores_by_task`.
        """
        head, rows = self.open_head(), torch.arange(len(images)) if rows is None else rows
        if not self.differs_by_task:
            return head.scores(images.features(rows)).cpu()
        tasks_B = tasks_B if self.manifest.head.needs_task else None
        return head.scores_by_task(images, rows, torch.tensor(self.manifest.class_tasks), tasks_B, sizes)

    def answers(self, images: Images, tasks_B: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """`logits`, and each image's familiarity if the head can tell."""
        if self.differs_by_task:
            return self.logits(images, None, tasks_B), None
        head, z_BD = self.open_head(), images.features()
        familiarity_B = head.familiarity(z_BD)
        return head.scores(z_BD).cpu(), None if familiarity_B is None else familiarity_B.cpu()

    def _parts(self) -> tuple[Rule, Any]:
        return create_parts(self.manifest.method, self.manifest.model.head, self.manifest.method_args)

    def _memory_under(self, prefix: str) -> Tensors:
        return {key.removeprefix(prefix): tensor for key, tensor in self.memory().items() if key.startswith(prefix)}

    def without_images(self) -> ModelState:
        """A model that predicts the same, and holds no training image."""
        if not self.manifest.stored_images:
            return self
        emptied = self.with_memory(self._parts()[0], {}, {})
        return replace(emptied, manifest=replace(emptied.manifest, withheld_images=self.manifest.stored_images))

    def with_base(self, base_model: str | os.PathLike[str] | None) -> ModelState:
        """With the base model in its new place, if it has moved. Whoever loads the weights checks them."""
        if not base_model:
            return self
        return replace(self, manifest=replace(self.manifest, base_model=self.manifest.base_model.moved_to(base_model)))

    def with_result(self, result: Result) -> ModelState:
        return replace(self, manifest=replace(self.manifest, results=[*self.manifest.results, result]))

    def changed(self, **fields: Any) -> ModelState:
        """With these fields of the manifest, and without what was true only of the model before."""
        return replace(self, manifest=replace(self.manifest, results=[], last_command="", **fields))

    def renamed(self, old: str, new: str) -> ModelState:
        """Only the label changes. The class keeps its prompt, and so its scores."""
        manifest, class_id = self.manifest, self.manifest.class_id(old)
        old = manifest.classes[class_id]
        require(new.strip(), "The new name is empty.")
        taken = [name for name in manifest.classes if name != old and class_key(name) == class_key(new)]
        require(not taken, f"Cannot rename {old!r} to {new!r}: the model has a class of that name.")
        classes, *tasks = (
            [new if name == old else name for name in names] for names in (manifest.classes, *manifest.tasks)
        )
        return replace(self, manifest=replace(manifest, classes=classes, tasks=tasks, last_command=""))

    def without_class(self, name: str) -> ModelState:
        """The class can no longer be predicted, and later ids move down by one. The weights stay as they are."""
        manifest, class_id = self.manifest, self.manifest.class_id(name)
        name = manifest.classes[class_id]
        require(len(manifest.classes) > 1, f"{name!r} is the model's only class. Delete the model instead.")
        kept = [index for index in range(len(manifest.classes)) if index != class_id]
        state = self.changed(
            classes=[manifest.classes[index] for index in kept],
            prompts=[manifest.prompts[index] for index in kept],
            tasks=[[other for other in task if other != name] for task in manifest.tasks],
        )
        rule, images = self.rule(), self.learned_images().corrected({}, kept)
        rule.forget_class(class_id)
        head = self.open_head().removed(class_id) if not manifest.withheld_images else self._rows_without(class_id)
        return replace(state, learned_images=lambda: images).with_head(head, rule)

    def _rows_without(self, class_id: int) -> Outcome:
        return Outcome(Linear(**without_row(self.head, class_id, Linear._fields)), self.shared)

    def with_head(self, outcome: Outcome, rule: Rule) -> ModelState:
        state = replace(self, head=outcome.linear._asdict(), shared=outcome.shared)
        return state.with_memory(rule, outcome.memory, self.backbone_memory())

    def info(self) -> dict[str, Any]:
        manifest = self.manifest
        to_predict = sum(
            tensor.nbytes for tensor in [*self.weights.values(), *self.head.values(), *self.shared.values()]
        )
        return {
            "base_model": manifest.base_model.name_or_path,
            "base_revision": manifest.base_model.revision,
            "method": manifest.method,
            "adapter": manifest.model.adapter,
            "head": manifest.model.head,
            "task_incremental": manifest.head.needs_task,
            "classes": list(manifest.classes),
            "tasks": [list(task) for task in manifest.tasks],
            "stored_images": manifest.stored_images,
            "bytes_to_predict": to_predict,
            "bytes_to_learn": to_predict + manifest.memory_bytes,
        }
