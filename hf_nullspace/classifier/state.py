"""Everything that a classifier has learned, as one value that can be kept, edited and written out."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from hf_nullspace.catalog import require_head_depth, with_defaults
from hf_nullspace.classifier.history import History
from hf_nullspace.data.names import class_key, require_few_enough
from hf_nullspace.data.preprocessing import Preprocessing
from hf_nullspace.errors import require, unknown
from hf_nullspace.methods import create_method
from hf_nullspace.methods.base import Memory, Method
from hf_nullspace.models.adapter import NullSpaceAdapterConfig
from hf_nullspace.models.checkpoint import Checkpoint
from hf_nullspace.models.conv_net import ConvNetConfig
from hf_nullspace.models.task_scaling import is_scaling


@dataclass(frozen=True)
class Result:
    """An accuracy that was measured on the model as it stands."""

    dataset: str
    accuracy: float
    num_images: int


@dataclass(frozen=True)
class Manifest:
    """All of a model that is not a tensor, apart from its network's config."""

    base_model: Checkpoint
    base_fingerprint: str
    preprocessing: Preprocessing
    prompt: str
    method: str
    method_args: dict[str, Any]
    settings: dict[str, Any]
    head_depth: float = 0.0
    classes: list[str] = field(default_factory=list)
    """Names by id. Learning never changes an id."""
    prompts: list[str] = field(default_factory=list)
    """The text that stands for each class."""
    tasks: list[list[str]] = field(default_factory=list)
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
        with_defaults(self.method, self.base_model.model_type, {})
        require_head_depth(self.method, self.head_depth)
        create_method(self.method, self.method_args)
        require_few_enough(len(self.classes))
        require(len(self.classes) == len(self.prompts), f"{len(self.classes)} classes, {len(self.prompts)} prompts.")
        require(len(set(map(class_key, self.classes))) == len(self.classes), "two classes have one name.")
        in_tasks = [name for task in self.tasks for name in task]
        same = in_tasks == self.classes if self.base_model.is_conv else set(in_tasks) == set(self.classes)
        require(same, "its tasks do not have its classes.")
        require(all(math.isfinite(result.accuracy) for result in self.results), "an accuracy is not finite.")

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
    config: NullSpaceAdapterConfig | ConvNetConfig
    weights: dict[str, Tensor]
    """The adapter's, or a conv net's trunk."""
    head: dict[str, Tensor]
    """Empty until there is a class."""
    memory: Callable[[], Memory]
    """The method's `state_dict`. It is a function, so that predicting need not download it."""
    shared: dict[str, Tensor] = field(default_factory=dict)
    """The part of the head that belongs to no one class."""
    history: History = field(default_factory=History, compare=False)

    @property
    def is_conv(self) -> bool:
        """A conv net is task-incremental: it has a head for each task, and must be told an image's task."""
        return self.manifest.base_model.is_conv

    @property
    def differs_by_task(self) -> bool:
        return self.is_conv or any(map(is_scaling, self.weights))

    def method(self) -> Method:
        method = create_method(self.manifest.method, self.manifest.method_args)
        method.load_state_dict(self.memory())
        return method

    def with_method(self, method: Method) -> "ModelState":
        memory = method.state_dict()
        size = sum(tensor.nbytes for tensor in method.memory.values())
        manifest = replace(self.manifest, memory_bytes=size, stored_images=method.stored_images())
        return replace(self, manifest=manifest, memory=lambda: memory)

    def without_images(self) -> "ModelState":
        """A model that predicts the same, and holds no training image."""
        if not self.manifest.stored_images:
            return self
        emptied = self.with_method(create_method(self.manifest.method, self.manifest.method_args))
        return replace(emptied, manifest=replace(emptied.manifest, withheld_images=self.manifest.stored_images))

    def with_base(self, base_model: str | os.PathLike[str] | None) -> "ModelState":
        """With the base model in its new place, if it has moved. Whoever loads the weights checks them."""
        if not base_model:
            return self
        checkpoint = Checkpoint.find(base_model)
        require(
            not (self.is_conv or checkpoint.is_conv), "base_model is for pretrained backbones; a conv net has none."
        )
        return replace(self, manifest=replace(self.manifest, base_model=checkpoint))

    def with_result(self, result: Result) -> "ModelState":
        return replace(self, manifest=replace(self.manifest, results=[*self.manifest.results, result]))

    def renamed(self, old: str, new: str) -> "ModelState":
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

    def without_class(self, name: str) -> "ModelState":
        """The class can no longer be predicted, and later ids move down by one. The weights stay as they are."""
        manifest, class_id = self.manifest, self.manifest.class_id(name)
        name = manifest.classes[class_id]
        require(len(manifest.classes) > 1, f"{name!r} is the model's only class. Delete the model instead.")
        kept = [index for index in range(len(manifest.classes)) if index != class_id]
        manifest = replace(
            manifest,
            classes=[manifest.classes[index] for index in kept],
            prompts=[manifest.prompts[index] for index in kept],
            tasks=[[other for other in task if other != name] for task in manifest.tasks],
            results=[],
            last_command="",
        )
        method = self.method()
        if not manifest.withheld_images:
            method.forget_class(class_id)
        head = {key: tensor[kept] for key, tensor in self.head.items()}
        return replace(self, manifest=manifest, head=head).with_method(method)

    def info(self) -> dict[str, Any]:
        manifest = self.manifest
        to_predict = sum(
            tensor.nbytes for tensor in [*self.weights.values(), *self.head.values(), *self.shared.values()]
        )
        return {
            "base_model": manifest.base_model.name_or_path,
            "base_revision": manifest.base_model.revision,
            "method": manifest.method,
            "task_incremental": self.is_conv,
            "classes": list(manifest.classes),
            "tasks": [list(task) for task in manifest.tasks],
            "stored_images": manifest.stored_images,
            "bytes_to_predict": to_predict,
            "bytes_to_learn": to_predict + manifest.memory_bytes,
        }
