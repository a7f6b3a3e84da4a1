"""A model as safetensors and JSON. docs/saved-files.md describes the format. Nothing in a file is trusted."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from hf_nullspace.classifier.card import render_card
from hf_nullspace.classifier.state import Manifest, ModelState
from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.files import json_bytes
from hf_nullspace.methods.base import Memory
from hf_nullspace.models.adapter import NullSpaceAdapterConfig
from hf_nullspace.models.conv_net import ConvNet, ConvNetConfig
from hf_nullspace.models.task_scaling import is_scaling, require_whole_scalings
from hf_nullspace.models.weights import not_finite

FORMAT_VERSION = 1
MANIFEST, CARD, MEMORY = "nullspace_config.json", "README.md", "memory.safetensors"
ADAPTER, _ADAPTER_CONFIG, _HEAD = "adapter_model.safetensors", "adapter_config.json", "head.safetensors"
_CONV, _CONV_CONFIG, _PROCESSOR = "model.safetensors", "config.json", "preprocessor_config.json"
FILES = (MANIFEST, CARD, MEMORY, ADAPTER, _ADAPTER_CONFIG, _HEAD, _CONV, _CONV_CONFIG, _PROCESSOR)
_CONV_HEAD, _SHARED = "classifier.weight", "shared/"
_MAX_JSON_BYTES, _MAX_SIDE = 2**26, 2**20


def encode_state(state: ModelState, location: str) -> dict[str, bytes]:
    """The files by name. `location` is where the card's example loads the model from."""
    tensors, configs = _network_files(state)
    tensors[MEMORY] = state.memory()
    files = {name: safetensors.torch.save(values, metadata={"format": "pt"}) for name, values in tensors.items()}
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    configs[MANIFEST] = {"format_version": FORMAT_VERSION, **asdict(state.manifest), "sha256": digests}
    files |= {name: json_bytes(values) for name, values in configs.items()}
    return files | {CARD: render_card(state.manifest, location).encode()}


def decode_state(locate: Callable[[str], Path], source: str) -> ModelState:
    """Read the files that `locate` finds by name. `source` names their folder or repository in messages."""
    reader = _Reader(locate, source)
    manifest = reader.manifest
    config, weights, head = reader.conv_net() if manifest.base_model.is_conv else reader.adapter()
    shared = {name.removeprefix(_SHARED): head.pop(name) for name in list(head) if name.startswith(_SHARED)}
    with reader.checking(_CONV if manifest.base_model.is_conv else _HEAD):
        count, found = len(manifest.classes), {key: (t.shape[:1], t.dim(), t.dtype) for key, t in head.items()}
        wanted = {"weight": ((count,), 2, torch.float32), "bias": ((count,), 1, torch.float32)} if count else {}
        require(found == wanted, f"it does not have a `weight` and a `bias` for {count} classes.")
    return ModelState(manifest, config, weights, head, cache(reader.memory), shared)


def _network_files(state: ModelState) -> tuple[dict[str, dict[str, Tensor]], dict[str, dict[str, Any]]]:
    """The tensor files and the JSON files of the network, as PEFT or transformers would load them."""
    manifest, config, base = state.manifest, state.config, state.manifest.base_model
    scalings = {name: tensor for name, tensor in state.weights.items() if is_scaling(name)}
    if isinstance(config, NullSpaceAdapterConfig):
        adapter = {name: tensor for name, tensor in state.weights.items() if name not in scalings}
        config = replace(config, base_model_name_or_path=base.name_or_path, revision=base.revision, inference_mode=True)
        shared = {_SHARED + name: tensor for name, tensor in state.shared.items()}
        return {ADAPTER: adapter, _HEAD: state.head | shared | scalings}, {_ADAPTER_CONFIG: config.to_dict()}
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


class _Reader:
    def __init__(self, locate: Callable[[str], Path], source: str) -> None:
        self._locate, self._source = locate, source
        values = self._json(MANIFEST)
        require(
            values.get("format_version") == FORMAT_VERSION,
            f"{source} has format_version {values.get('format_version')}, and this hf-nullspace reads "
            f"{FORMAT_VERSION}. Upgrade the package.",
        )
        with self.checking(MANIFEST):
            self.manifest: Manifest = TypeAdapter(Manifest).validate_python(values)
            self.manifest.require_consistent()
            self._digests = TypeAdapter(dict[str, str]).validate_python(values.get("sha256"))

    def adapter(self) -> tuple[NullSpaceAdapterConfig, dict[str, Tensor], dict[str, Tensor]]:
        values, head, weights = self._json(_ADAPTER_CONFIG), self._tensors(_HEAD), self._tensors(ADAPTER)
        with self.checking(_ADAPTER_CONFIG):
            plain = {"inference_mode": False, "modules_to_save": None, "task_type": None}
            config = TypeAdapter(NullSpaceAdapterConfig).validate_python(values | plain)
            units = {tensor.shape[:1] for name, tensor in weights.items() if name.endswith("_down.weight")}
            require(units == {(config.bottleneck * config.experts,)}, f"its sizes are not those of {ADAPTER}.")
        return config, weights | {name: head.pop(name) for name in list(head) if is_scaling(name)}, head

    def conv_net(self) -> tuple[ConvNetConfig, dict[str, Tensor], dict[str, Tensor]]:
        values, weights = self._json(_CONV_CONFIG), self._tensors(_CONV)
        with self.checking(_CONV_CONFIG):
            scramble = TypeAdapter(bool).validate_python(values.get("scramble_pixels"))
        with self.checking(_CONV):
            rows = {tensor.shape[:1] for name, tensor in weights.items() if name.endswith(".task_mean")}
            require(rows <= {(len(self.manifest.tasks),)}, "it has the statistics of another number of tasks.")
        weight_CD = weights.pop(_CONV_HEAD, None)
        head = {} if weight_CD is None else {"weight": weight_CD, "bias": torch.zeros(len(self.manifest.classes))}
        return ConvNetConfig(self.manifest.base_model.model_type, scramble_pixels=scramble), weights, head

    def memory(self) -> Memory:
        memory = self._tensors(MEMORY)
        with self.checking(MEMORY):
            count = memory.get("num_tasks", torch.tensor(-1))
            fits = not count.dim() and count.item() in range(len(self.manifest.tasks) + 1)
            require(fits, "its num_tasks does not fit the model's tasks.")
        return memory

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

    def _json(self, name: str) -> dict[str, Any]:
        path = self._path(name)
        with self.checking(name):
            require(path.stat().st_size <= _MAX_JSON_BYTES, f"it is over {_MAX_JSON_BYTES // 2**20} MiB.")
            values = json.loads(path.read_bytes())
            json_bytes(values)  # it refuses NaN, and text that is not Unicode
            return TypeAdapter(dict[str, Any]).validate_python(values)

    def _tensors(self, name: str) -> dict[str, Tensor]:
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
