"""The MODEL folder: safetensors and JSON, written all at once. docs/saved-files.md describes it."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from hf_nullspace.data.preprocessing import Preprocessing
from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.files import current, is_vacant, json_bytes, write_together
from hf_nullspace.models.adapter import NullSpaceAdapterConfig
from hf_nullspace.models.checkpoint import Checkpoint

FORMAT_VERSION = 1
_MANIFEST = "nullspace_config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_TENSOR_FILES = {"adapter": "adapter_model.safetensors", "head": "head.safetensors", "memory": "memory.safetensors"}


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
    classes: list[str]
    """Names by id. An id never changes."""
    prompts: list[str]
    """The text that stands for each class."""
    tasks: list[list[str]]
    stored_images: int = 0


@dataclass(frozen=True)
class SavedModel:
    manifest: Manifest
    adapter_config: NullSpaceAdapterConfig
    adapter: dict[str, Tensor]
    head: dict[str, Tensor]
    memory: dict[str, Tensor]


def holds_model(folder: Path) -> bool:
    return current(folder, _MANIFEST).is_file()


def write_model(folder: Path, model: SavedModel, card: str) -> None:
    require(
        is_vacant(folder) or holds_model(folder),
        f"{folder} is neither empty nor a saved model. Choose another folder; nothing in this one was touched.",
    )
    files = {
        file: safetensors.torch.save(getattr(model, part), metadata={"format": "pt"})
        for part, file in _TENSOR_FILES.items()
    }
    digests = {file: hashlib.sha256(content).hexdigest() for file, content in files.items()}
    files[_ADAPTER_CONFIG] = json_bytes(model.adapter_config.to_dict())
    files[_MANIFEST] = json_bytes({"format_version": FORMAT_VERSION, **asdict(model.manifest), "sha256": digests})
    files["README.md"] = card.encode()
    write_together(folder, files)


def read_model(folder: Path) -> SavedModel:
    require(holds_model(folder), f"{folder} is not a saved model: there is no {folder / _MANIFEST}.")
    values = _read_json(folder, _MANIFEST)
    require(
        values.get("format_version") == FORMAT_VERSION,
        f"{folder} has format_version {values.get('format_version')}, and this hf-nullspace reads {FORMAT_VERSION}. "
        "Upgrade the package.",
    )
    manifest = _validated(Manifest, values, folder / _MANIFEST)
    digests = _validated(dict[str, str], values.get("sha256"), folder / _MANIFEST)
    adapter_values = _read_json(folder, _ADAPTER_CONFIG) | {"inference_mode": False}
    adapter_config = _validated(NullSpaceAdapterConfig, adapter_values, folder / _ADAPTER_CONFIG)

    tensors = {}
    for part, file in _TENSOR_FILES.items():
        content = _read(folder, file)
        intact = hashlib.sha256(content).hexdigest() == digests.get(file)
        require(intact, f"{folder / file} is damaged: it is not the file that was saved with this model.")
        tensors[part] = safetensors.torch.load(content)
    counts = len(manifest.classes), len(manifest.prompts), len(tensors["head"].get("bias", ()))
    require(len(set(counts)) == 1, "{} is damaged: {} classes, {} prompts and {} head rows.".format(folder, *counts))
    return SavedModel(manifest, adapter_config, **tensors)


def _read(folder: Path, file: str) -> bytes:
    path = current(folder, file)
    require(path.is_file(), f"{folder / file} is missing.")
    return path.read_bytes()


def _read_json(folder: Path, file: str) -> dict[str, Any]:
    content = _read(folder, file)
    try:
        return _validated(dict[str, Any], json.loads(content), folder / file)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{folder / file} is damaged: {first_line(error)}") from error


def _validated(kind: Any, values: Any, path: Path) -> Any:
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        fault = error.errors()[0]
        raise UsageError(f"{path} is damaged: {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from error
