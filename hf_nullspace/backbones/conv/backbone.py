"""A conv net as a classifier holds it while it learns: the trunk, with the heads apart."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from hf_nullspace.backbones.base import Backbone, Blueprint, FileReader, Files, Tensors, Update
from hf_nullspace.backbones.checkpoint import Checkpoint
from hf_nullspace.backbones.conv import norm_statistics
from hf_nullspace.backbones.conv.net import ConvNet, ConvNetConfig, task_columns
from hf_nullspace.backbones.conv.trunks import ARCHITECTURES, Trunk
from hf_nullspace.backbones.task import Task
from hf_nullspace.backbones.task_scaling import is_scaling, shape_scalings
from hf_nullspace.backbones.weights import copy_to_cpu, require_fitting
from hf_nullspace.config import ModelSettings
from hf_nullspace.errors import require
from hf_nullspace.runtime.distributed import from_main, world_size
from hf_nullspace.runtime.hardware import Hardware

WEIGHTS, CONFIG, PROCESSOR = "model.safetensors", "config.json", "preprocessor_config.json"
_HEAD = "classifier.weight"
# The images behind a task's normalisation statistics, those behind their drift, and how many go through at once.
_OWN_SAMPLE, _DRIFT_SAMPLE, _BATCH = 2048, 512, 256


class ConvBackbone(Backbone):
    """It trains in the hardware's format, and always predicts in float32."""

    cpu_batch = 64

    def __init__(self, blueprint: Blueprint, config: Any, hardware: Hardware, settings: Mapping[str, Any]) -> None:
        super().__init__(blueprint, config, hardware, settings)
        self.architecture = ARCHITECTURES[config.backbone]
        self.size = self.feature_size = self.architecture.width
        size = blueprint.preprocessing.size
        require(size == (self.architecture.image_size,) * 2, f"{config.backbone} takes no images of {size}.")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings["seed"])
            self.trunk = Trunk(config.backbone, scramble=config.scramble_pixels)
            for layer in self.trunk.modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    self.architecture.initialise(layer.weight)
        self.to(self.device).eval()

    @classmethod
    def start(cls, blueprint: Blueprint, peft_config: Any, hardware: Hardware, settings: Mapping[str, Any]) -> Self:
        config = ConvNetConfig(blueprint.base_model.model_type, scramble_pixels=blueprint.model.scramble_pixels)
        return cls(blueprint, config, hardware, settings)

    @staticmethod
    def require_fitting(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
        plain = vars(ModelSettings())
        misplaced = [
            key
            for key in plain.keys() - {"adapter", "head", "scramble_pixels"}
            if settings.get(key, plain[key]) != plain[key]
        ]
        require(
            not misplaced,
            f"{checkpoint.name_or_path} has no adapters or prompts. Leave out {', '.join(sorted(misplaced))}.",
        )
        for key, value in settings.items():
            is_count = key.endswith(("samples", "train_batch_size")) and key != "residual_samples"
            require(
                not (is_count and value == 1), f"{key}=1 is too few for a conv net, which normalises over its batch."
            )
        unused = [
            key for key in ("torch_compile", "activation_checkpointing", "gradient_checkpointing") if settings.get(key)
        ]
        require(not unused, f"{', '.join(unused)} is not supported on a conv net.")

    @staticmethod
    def files(blueprint: Blueprint, config: Any, weights: Tensors, head: Tensors, tasks: list[list[str]]) -> Files:
        classes = [name for task in tasks for name in task]
        config = ConvNetConfig(
            config.backbone,
            [len(task) for task in tasks],
            config.scramble_pixels,
            {name.removeprefix("trunk."): list(t.shape) for name, t in sorted(weights.items()) if is_scaling(name)},
            architectures=[ConvNet.__name__],
            id2label=dict(enumerate(classes)),
            label2id={name: class_id for class_id, name in enumerate(classes)},
        )
        return {
            WEIGHTS: weights | ({_HEAD: head["weight"]} if head else {}),
            CONFIG: config.to_diff_dict(),
            PROCESSOR: json.loads(blueprint.base_model.load_image_processor().to_json_string()),
        }

    @staticmethod
    def from_files(blueprint: Blueprint, reader: FileReader, num_tasks: int) -> tuple[Any, Tensors, Tensors]:
        values, weights = reader.json(CONFIG), reader.tensors(WEIGHTS)
        with reader.checking(CONFIG):
            scramble = TypeAdapter(bool).validate_python(values.get("scramble_pixels"))
        with reader.checking(WEIGHTS):
            rows = {tensor.shape[:1] for name, tensor in weights.items() if name.endswith(".task_mean")}
            require(rows <= {(num_tasks,)}, "it has the statistics of another number of tasks.")
        weight_CD = weights.pop(_HEAD, None)
        head = {} if weight_CD is None else {"weight": weight_CD, "bias": torch.zeros(weight_CD.shape[:1])}
        return ConvNetConfig(blueprint.base_model.model_type, scramble_pixels=scramble), weights, head

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.trunk(pixel_values)

    def adapting(self, task: Task, memory: Tensors) -> Update:
        require(len(task.labels) >= 2 * world_size(), "A conv net's task needs two images for each process.")
        return _CarriedUpdate(self, task)

    def weights(self) -> Tensors:
        """A copy of the trunk's tensors, under their names in `ConvNet`."""
        return copy_to_cpu(self.state_dict())

    def load_weights(self, weights: Tensors) -> None:
        shape_scalings(self, {key: tensor.shape for key, tensor in weights.items() if is_scaling(key)})
        num_tasks = next((len(tensor) for key, tensor in weights.items() if key.endswith(".task_mean")), 0)
        for norm in norm_statistics.norms_of(self.trunk):
            norm.task_mean, norm.task_var = (norm.weight.new_zeros(num_tasks, norm.num_features) for _ in range(2))
        require_fitting(weights, self.state_dict())
        self.load_state_dict(weights)


class _CarriedUpdate(Update):
    """Carries the old tasks' normalisation statistics across the change, and then stores the new tasks'."""

    backbone: ConvBackbone

    def __init__(self, backbone: ConvBackbone, task: Task) -> None:
        super().__init__(backbone)
        self.task, self._has_scalings = task, any(map(is_scaling, backbone.state_dict()))

    @contextmanager
    def training(self) -> Iterator[None]:
        before = self._as_old_tasks_see()
        yield
        for index, pair in enumerate(zip(before, self._as_old_tasks_see(), strict=True)):
            norm_statistics.carry(index, *pair)

    def finish(self) -> None:
        labels_N = self.task.labels
        for index, columns in list(enumerate(task_columns(self.task.task_sizes)))[self.task.index :]:
            own_N = (columns.start <= labels_N) & (labels_N < columns.stop)
            norm_statistics.append(self._measure(index, own_N, _OWN_SAMPLE))
        if world_size() > 1:
            self.backbone.load_weights(from_main(self.backbone.weights()))

    def _as_old_tasks_see(self) -> list[norm_statistics.Statistics]:
        """The statistics of the new images, which stand in for the old ones. Only scalings make them differ by task."""
        count, all_N = self.task.index, torch.ones_like(self.task.labels, dtype=torch.bool)
        measured = [
            self._measure(i, all_N, _DRIFT_SAMPLE) for i in range(count if self._has_scalings else min(count, 1))
        ]
        return measured if self._has_scalings else measured * count

    def _measure(self, index: int, among_N: Tensor, samples: int) -> norm_statistics.Statistics:
        order = torch.randperm(len(among_N), generator=self.task.generator())
        rows = order[among_N[order]][:samples]
        batches = (self.task.images.batch(part)["pixel_values"] for part in rows.tensor_split(-(-len(rows) // _BATCH)))
        return norm_statistics.measure(self.backbone.trunk, index, batches)
