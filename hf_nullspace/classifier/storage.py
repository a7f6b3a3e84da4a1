"""The MODEL folder: safetensors and JSON, written all at once. docs/saved-files.md describes it."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from huggingface_hub import HfApi
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from hf_nullspace.classifier.card import render_card
from hf_nullspace.classifier.state import Manifest, ModelState
from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.files import current, is_local, is_vacant, json_bytes, write_together
from hf_nullspace.models.adapter import NullSpaceAdapterConfig
from hf_nullspace.models.checkpoint import loading
from hf_nullspace.models.conv_net import ConvNet, ConvNetConfig
from hf_nullspace.models.task_scaling import is_scaling

FORMAT_VERSION = 1
BUNDLED_BASE = "base_model"
"""Both the subfolder of a base model that was uploaded with a classifier, and its name in that manifest."""

_MANIFEST, _ADAPTER_CONFIG, _CARD = "nullspace_config.json", "adapter_config.json", "README.md"
_ADAPTER, _HEAD, _MEMORY = "adapter_model.safetensors", "head.safetensors", "memory.safetensors"
_CONV, _CONV_CONFIG, _PROCESSOR = "model.safetensors", "config.json", "preprocessor_config.json"
_FILES = (_MANIFEST, _ADAPTER_CONFIG, _CARD, _ADAPTER, _HEAD, _MEMORY, _CONV, _CONV_CONFIG, _PROCESSOR)
_CONV_HEAD, _SHARED = "classifier.weight", "shared/"
_UNDO = "undo"


def holds_model(folder: Path) -> bool:
    return current(folder, _MANIFEST).is_file()


def require_model(folder: Path) -> None:
    require(holds_model(folder), f"{folder} is not a saved model: there is no {folder / _MANIFEST}.")


def require_model_or_vacant(folder: Path) -> None:
    require(
        is_vacant(folder) or holds_model(folder),
        f"{folder} is neither empty nor a saved model. Choose another folder; nothing in this one was touched.",
    )


def write_model(folder: Path, state: ModelState, location: str = ".") -> None:
    """Save the state, and keep the model that it replaces in `undo/`.

    Args:
        location: Where the card's example loads the model from.
    """
    require_model_or_vacant(folder)
    tensors, configs = _network_files(state)
    tensors[_MEMORY] = state.memory()
    files = {name: safetensors.torch.save(values, metadata={"format": "pt"}) for name, values in tensors.items()}
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    files |= {name: json_bytes(values) for name, values in configs.items()}
    files[_MANIFEST] = json_bytes({"format_version": FORMAT_VERSION, **asdict(state.manifest), "sha256": digests})
    files[_CARD] = render_card(state.manifest, location).encode()

    before = _contents(folder)
    require(
        _MANIFEST not in before or (_ADAPTER in before) == (_ADAPTER in files),
        f"{folder} holds a model on another kind of backbone, whose files would mix with these. Choose another folder.",
    )
    before = {name: content for name, content in before.items() if name in files}
    if before != files:  # saving the same model again must not use up the undo
        write_together(folder, files | {f"{_UNDO}/{name}": content for name, content in before.items()})


def undo_last_change(folder: str | os.PathLike[str]) -> ModelState:
    """Put back the model that the last save replaced, and return it. One change can be undone."""
    folder = Path(folder).expanduser()
    require_model(folder)
    earlier = _contents(folder, f"{_UNDO}/")
    differs = not earlier.items() <= _contents(folder).items()
    require(_MANIFEST in earlier and differs, f"{folder} has no earlier state to go back to.")
    state = _read_state(lambda name: current(folder, f"{_UNDO}/{name}"), f"{folder / _UNDO}")
    write_together(folder, earlier)
    for name in earlier:
        (folder / _UNDO / name).unlink()
    with suppress(OSError):  # it has files of the user's
        (folder / _UNDO).rmdir()
    return state


def open_model(source: str | os.PathLike[str], revision: str | None = None) -> ModelState:
    """Read a model from a folder or from the Hub. From the Hub, its memory is fetched only when it is needed."""
    if is_local(source) or "/" not in str(source):
        folder = Path(source).expanduser()
        require_model(folder)
        state = _read_state(partial(current, folder), str(folder))
        if current(folder, _MEMORY).exists():
            state.memory()  # now, while the folder is sure to hold this version
        bundled: dict[str, Any] = {"name_or_path": str(folder.resolve() / BUNDLED_BASE)}
    else:
        repo_id, api = str(source), HfApi()
        with loading(repo_id):
            commit = api.resolve_revision(repo_id, revision=revision).resolved

        def download(name: str) -> Path:
            with loading(repo_id):
                return Path(api.hf_hub_download(repo_id, name, revision=commit))

        state = _read_state(download, repo_id)
        bundled = {"name_or_path": repo_id, "revision": commit, "subfolder": BUNDLED_BASE}

    base = state.manifest.base_model
    if base.name_or_path == BUNDLED_BASE:
        return replace(state, manifest=replace(state.manifest, base_model=replace(base, **bundled)))
    return state


def _network_files(state: ModelState) -> tuple[dict[str, dict[str, Tensor]], dict[str, dict[str, Any]]]:
    """The tensor files and the JSON files of the network, as PEFT or transformers would load them."""
    manifest, config, base = state.manifest, state.config, state.manifest.base_model
    scalings = {name: tensor for name, tensor in state.weights.items() if is_scaling(name)}
    if isinstance(config, NullSpaceAdapterConfig):
        adapter = {name: tensor for name, tensor in state.weights.items() if name not in scalings}
        config = replace(config, base_model_name_or_path=base.name_or_path, revision=base.revision, inference_mode=True)
        shared = {_SHARED + name: tensor for name, tensor in state.shared.items()}
        return {_ADAPTER: adapter, _HEAD: state.head | shared | scalings}, {_ADAPTER_CONFIG: config.to_dict()}
    config = ConvNetConfig(
        config.backbone,
        manifest.task_sizes,
        config.scramble_pixels,
        {name.removeprefix("trunk."): list(tensor.shape) for name, tensor in sorted(scalings.items())},
        architectures=[ConvNet.__name__],
        id2label=dict(enumerate(manifest.classes)),
        label2id={name: class_id for class_id, name in enumerate(manifest.classes)},
    )
    head = {_CONV_HEAD: state.head["weight"]} if state.head else {}
    configs = {
        _CONV_CONFIG: config.to_diff_dict(),
        _PROCESSOR: json.loads(base.load_image_processor().to_json_string()),
    }
    return {_CONV: state.weights | head}, configs


def _contents(folder: Path, prefix: str = "") -> dict[str, bytes]:
    paths = {name: current(folder, prefix + name) for name in _FILES}
    return {name: path.read_bytes() for name, path in paths.items() if path.is_file()}


def _read_state(locate: Callable[[str], Path], source: str) -> ModelState:
    def read(name: str) -> bytes:
        path = locate(name)
        require(path.is_file(), f"{source}/{name} is missing.")
        return path.read_bytes()

    def parse(name: str) -> dict[str, Any]:
        try:
            return _validated(dict[str, Any], json.loads(read(name)), f"{source}/{name}")
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise UsageError(f"{source}/{name} is damaged: {first_line(error)}") from error

    def tensors(name: str) -> dict[str, Tensor]:
        content = read(name)
        intact = hashlib.sha256(content).hexdigest() == digests.get(name)
        require(intact, f"{source}/{name} is damaged: it is not the file that was saved with this model.")
        return safetensors.torch.load(content)

    values = parse(_MANIFEST)
    require(
        values.get("format_version") == FORMAT_VERSION,
        f"{source} has format_version {values.get('format_version')}, and this hf-nullspace reads {FORMAT_VERSION}. "
        "Upgrade the package.",
    )
    manifest = _validated(Manifest, values, f"{source}/{_MANIFEST}")
    digests = _validated(dict[str, str], values.get("sha256"), f"{source}/{_MANIFEST}")
    config: NullSpaceAdapterConfig | ConvNetConfig
    if manifest.base_model.is_conv:
        scramble = _validated(bool, parse(_CONV_CONFIG).get("scramble_pixels"), f"{source}/{_CONV_CONFIG}")
        config, weights = ConvNetConfig(manifest.base_model.model_type, scramble_pixels=scramble), tensors(_CONV)
        weight_CD = weights.pop(_CONV_HEAD, None)
        head = {} if weight_CD is None else {"weight": weight_CD, "bias": torch.zeros(len(weight_CD))}
    else:
        adapter_values = parse(_ADAPTER_CONFIG) | {"inference_mode": False}
        config, head = _validated(NullSpaceAdapterConfig, adapter_values, f"{source}/{_ADAPTER_CONFIG}"), tensors(_HEAD)
        weights = tensors(_ADAPTER) | {name: head.pop(name) for name in list(head) if is_scaling(name)}
    shared = {name.removeprefix(_SHARED): head.pop(name) for name in list(head) if name.startswith(_SHARED)}
    counts = len(manifest.classes), len(manifest.prompts), len(head.get("bias", ()))
    require(len(set(counts)) == 1, "{} is damaged: {} classes, {} prompts and {} head rows.".format(source, *counts))
    return ModelState(manifest, config, weights, head, cache(partial(tensors, _MEMORY)), shared)


def _validated(kind: Any, values: Any, where: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        fault = error.errors()[0]
        raise UsageError(f"{where} is damaged: {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from error
