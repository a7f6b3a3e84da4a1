"""A model as safetensors and JSON. docs/saved-files.md describes the format. Nothing in a file is trusted."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from hf_nullspace.backbones import NETWORK_FILES, backbone_class
from hf_nullspace.backbones.task_scaling import require_whole_scalings
from hf_nullspace.backbones.weights import not_finite
from hf_nullspace.classifier.card import render_card
from hf_nullspace.classifier.learned_images import LearnedImages
from hf_nullspace.classifier.migrations import manifest_from_1, memory_from_1
from hf_nullspace.classifier.state import Manifest, ModelState
from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.files import json_bytes
from hf_nullspace.registry import METHODS, all_methods

FORMAT_VERSION = 2
MANIFEST, CARD, MEMORY = "nullspace_config.json", "README.md", "memory.safetensors"
LEARNED_IMAGES = "learned_images.safetensors"
FILES = (MANIFEST, CARD, MEMORY, *NETWORK_FILES)
_SHARED = "shared/"
_MAX_JSON_BYTES, _MAX_SIDE = 2**26, 2**20


def encode_state(state: ModelState, location: str) -> dict[str, bytes]:
    """The files by name. `location` is where the card's example loads the model from."""
    manifest, head = state.manifest, state.head | {_SHARED + name: tensor for name, tensor in state.shared.items()}
    contents = backbone_class(manifest.base_model).files(manifest, state.config, state.weights, head, manifest.tasks)
    contents[MEMORY] = state.memory()
    if len((images := state.learned_images()).files_N):
        contents[LEARNED_IMAGES] = images._asdict()
    tensors = [name for name in contents if name.endswith(".safetensors")]
    files = {name: safetensors.torch.save(contents.pop(name), metadata={"format": "pt"}) for name in tensors}
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    contents[MANIFEST] = {"format_version": FORMAT_VERSION, **asdict(manifest), "sha256": digests}
    files |= {name: json_bytes(values) for name, values in contents.items()}
    return files | {CARD: render_card(state.manifest, location).encode()}


def decode_state(locate: Callable[[str], Path], source: str) -> ModelState:
    """Read the files that `locate` finds by name. `source` names their folder or repository in messages."""
    reader = _Reader(locate, source)
    manifest = reader.manifest
    config, weights, head = backbone_class(manifest.base_model).from_files(manifest, reader, len(manifest.tasks))
    shared = {name.removeprefix(_SHARED): head.pop(name) for name in list(head) if name.startswith(_SHARED)}
    count, found = len(manifest.classes), {key: (t.shape[:1], t.dim(), t.dtype) for key, t in head.items()}
    wanted = {"weight": ((count,), 2, torch.float32), "bias": ((count,), 1, torch.float32)} if count else {}
    require(
        found == wanted, f"{source} is damaged: its head does not have a `weight` and a `bias` for {count} classes."
    )
    return ModelState(manifest, config, weights, head, cache(reader.memory), shared, cache(reader.learned_images))


class _Reader:
    def __init__(self, locate: Callable[[str], Path], source: str) -> None:
        self._locate, self._source = locate, source
        values = self.json(MANIFEST)
        self._version, method = values.get("format_version"), values.get("method")
        require(
            self._version in (1, FORMAT_VERSION),
            f"{source} has format_version {self._version}, and this hf-nullspace reads up to {FORMAT_VERSION}. "
            "Upgrade the package.",
        )
        require(
            not isinstance(method, str) or method in METHODS or method in all_methods(),
            f"{source} was made with the method {method!r}, which is not installed. Install the package that has it.",
        )
        with self.checking(MANIFEST):
            if self._version == 1:
                try:
                    values = manifest_from_1(values, self.json)
                except (KeyError, TypeError) as error:
                    raise ValueError(f"it or its network's config lacks {error}.") from error
            self.manifest: Manifest = TypeAdapter(Manifest).validate_python(values)
            self.manifest.require_consistent()
            self._digests = TypeAdapter(dict[str, str]).validate_python(values.get("sha256"))

    def memory(self) -> dict[str, Tensor]:
        memory = self.tensors(MEMORY)
        with self.checking(MEMORY):
            count = memory.get("num_tasks", torch.tensor(-1))
            fits = not count.dim() and count.item() in range(len(self.manifest.tasks) + 1)
            require(fits, "its num_tasks does not fit the model's tasks.")
        return memory_from_1(memory, self.manifest) if self._version == 1 else memory

    def learned_images(self) -> LearnedImages:
        """Without this file a model is whole. It only cannot tell which images it has learned."""
        if LEARNED_IMAGES not in self._digests or not self._locate(LEARNED_IMAGES).is_file():
            return LearnedImages.empty()
        tensors = self.tensors(LEARNED_IMAGES)
        with self.checking(LEARNED_IMAGES):
            return LearnedImages.read(tensors, len(self.manifest.classes))

    @contextmanager
    def checking(self, name: str) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            fault = error.errors()[0]
            why = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}."
            raise UsageError(f"{self._source}/{name} is damaged: {why}") from error
        except (ValueError, RecursionError, SafetensorError) as error:
            raise UsageError(f"{self._source}/{name} is damaged: {first_line(error)}") from error

    def _path(self, name: str) -> Path:
        path = self._locate(name)
        require(path.is_file(), f"{self._source}/{name} is missing.")
        return path

    def json(self, name: str) -> dict[str, Any]:
        path = self._path(name)
        with self.checking(name):
            require(path.stat().st_size <= _MAX_JSON_BYTES, f"it is over {_MAX_JSON_BYTES // 2**20} MiB.")
            values = json.loads(path.read_bytes())
            json_bytes(values)  # it refuses NaN, and text that is not Unicode
            return TypeAdapter(dict[str, Any]).validate_python(values)

    def tensors(self, name: str) -> dict[str, Tensor]:
        content = self._path(name).read_bytes()
        with self.checking(name):
            intact = hashlib.sha256(content).hexdigest() == self._digests.get(name)
            require(intact, "it is not the file that was saved with this model.")
            tensors = safetensors.torch.load(content)
            hollow = [key for key, tensor in tensors.items() if not tensor.numel() and max(tensor.shape) > _MAX_SIDE]
            require(not hollow, f"{', '.join(hollow[:3])} has a size and no content.")
            faulty = not_finite(tensors)
            require(not faulty, f"{', '.join(faulty[:3])} is not finite.")
            require_whole_scalings(tensors)
            return tensors
