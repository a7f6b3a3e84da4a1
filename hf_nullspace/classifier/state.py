"""Everything that a classifier has learned, as one value that can be kept, edited and written out."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from hf_nullspace.data.names import class_key
from hf_nullspace.data.preprocessing import Preprocessing
from hf_nullspace.errors import require, unknown
from hf_nullspace.methods import create_method
from hf_nullspace.methods.base import Memory, Method
from hf_nullspace.models.adapter import NullSpaceAdapterConfig
from hf_nullspace.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Result:
    """An accuracy that was measured on the model as it stands."""

    dataset: str
    accuracy: float
    num_images: int


@dataclass(frozen=True)
class Manifest:
    """All of a model that is not a tensor, apart from the adapter's config."""

    base_model: Checkpoint
    base_fingerprint: str
    preprocessing: Preprocessing
    prompt: str
    method: str
    method_args: dict[str, Any]
    settings: dict[str, Any]
    classes: list[str] = field(default_factory=list)
    """Names by id. Learning never changes an id."""
    prompts: list[str] = field(default_factory=list)
    """The text that stands for each class."""
    tasks: list[list[str]] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    stored_images: int = 0
    memory_bytes: int = 0

    def class_id(self, name: str) -> int:
        keys = [class_key(known) for known in self.classes]
        if class_key(name) not in keys:
            raise unknown("class", name, self.classes)
        return keys.index(class_key(name))


@dataclass(frozen=True)
class ModelState:
    """Its tensors are on the CPU, and nothing changes them in place."""

    manifest: Manifest
    adapter_config: NullSpaceAdapterConfig
    adapter: dict[str, Tensor]
    head: dict[str, Tensor]
    """Empty until there is a class."""
    memory: Callable[[], Memory]
    """The method's `state_dict`. It is a function, so that predicting need not download it."""

    def method(self) -> Method:
        method = create_method(self.manifest.method, self.manifest.method_args)
        method.load_state_dict(self.memory())
        return method

    def with_method(self, method: Method) -> "ModelState":
        memory = method.state_dict()
        size = sum(tensor.nbytes for tensor in method.memory.values())
        return replace(self, manifest=replace(self.manifest, memory_bytes=size), memory=lambda: memory)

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
        return replace(self, manifest=replace(manifest, classes=classes, tasks=tasks))

    def without_class(self, name: str) -> "ModelState":
        """The class can no longer be predicted, and later ids move down by one. The adapter stays as it is."""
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
        )
        method = self.method()
        method.forget_class(class_id)
        head = {key: tensor[kept] for key, tensor in self.head.items()}
        return replace(self, manifest=manifest, head=head).with_method(method)

    def info(self) -> dict[str, Any]:
        manifest = self.manifest
        to_predict = sum(tensor.nbytes for tensor in [*self.adapter.values(), *self.head.values()])
        return {
            "base_model": manifest.base_model.name_or_path,
            "base_revision": manifest.base_model.revision,
            "method": manifest.method,
            "classes": list(manifest.classes),
            "tasks": [list(task) for task in manifest.tasks],
            "stored_images": manifest.stored_images,
            "bytes_to_predict": to_predict,
            "bytes_to_learn": to_predict + manifest.memory_bytes,
        }
