"""What every backbone offers.

Shapes: B images, D the embedding size.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from hf_nullspace.backbones.checkpoint import Checkpoint
from hf_nullspace.backbones.images import Images
from hf_nullspace.backbones.task import Task
from hf_nullspace.backbones.text import TextTower, class_prompt
from hf_nullspace.config import ModelSettings
from hf_nullspace.data.images import ImageSource
from hf_nullspace.data.preprocessing import Preprocessing
from hf_nullspace.runtime.hardware import Hardware

Tensors = dict[str, Tensor]
Files = dict[str, Any]
"""By file name, the tensors of a safetensors file or the values of a JSON file."""


@dataclass(frozen=True)
class Blueprint:
    """What a backbone is built from, apart from its network's config."""

    base_model: Checkpoint
    base_fingerprint: str
    preprocessing: Preprocessing
    model: ModelSettings


class FileReader(Protocol):
    def json(self, name: str) -> dict[str, Any]: ...
    def tensors(self, name: str) -> Tensors: ...
    def checking(self, name: str) -> AbstractContextManager[None]: ...


class Update:
    """One task's change of a backbone's weights."""

    follows_others = False
    """Whether it is added to a sum of earlier tasks' updates."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self.memory: Tensors = {}
        """What the backbone needs to go on learning, and not to predict."""

    @contextmanager
    def training(self) -> Iterator[None]:
        self._before = self.backbone.weights()
        yield
        self._trained = self.backbone.weights()

    def keep(self, share: float) -> None:
        """Set the weights to those before the task, plus this share of what training changed."""
        kept = {
            name: old.lerp(self._trained[name], share) for name, old in self._before.items() if old.is_floating_point()
        }
        self.backbone.load_weights(self._before | kept)

    def finish(self) -> None:
        """The head and the rule have seen the final weights."""


class Backbone(nn.Module):
    """Calling it gives raw embeddings. Its static methods serve a model whose base weights are not loaded."""

    size: int
    feature_size: int
    """Of `features`."""
    text: TextTower | None = None
    cpu_batch = 4
    """On a CPU a few images at a time are fastest: their activations stay in cache."""
    prefix_bytes = 0
    """The size of one image's `prefix`; 0 if there is none."""

    def __init__(self, blueprint: Blueprint, config: Any, hardware: Hardware, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.blueprint, self.config, self.hardware = blueprint, config, hardware
        self.device, self.dtype = hardware.device, hardware.dtype
        own = self.cpu_batch if self.device.type == "cpu" else 256
        self.eval_batch: int = settings.get("per_device_eval_batch_size") or own

    @classmethod
    def start(cls, blueprint: Blueprint, peft_config: Any, hardware: Hardware, settings: Mapping[str, Any]) -> Backbone:
        """An untrained one. Its own `blueprint` has the base model's fingerprint."""
        raise NotImplementedError

    @classmethod
    def load(cls, blueprint: Blueprint, config: Any, hardware: Hardware, settings: Mapping[str, Any]) -> Backbone:
        """One that is ready for the weights of a saved model."""
        return cls(blueprint, config, hardware, settings)

    @staticmethod
    def require_fitting(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
        """Refuse those of a run's settings, the method's among them, that this kind of backbone cannot follow."""
        raise NotImplementedError

    @staticmethod
    def files(blueprint: Blueprint, config: Any, weights: Tensors, head: Tensors, tasks: list[list[str]]) -> Files:
        """The weights and the head's tensors, as PEFT or transformers would save them."""
        raise NotImplementedError

    @staticmethod
    def from_files(blueprint: Blueprint, reader: FileReader, num_tasks: int) -> tuple[Any, Tensors, Tensors]:
        """The config, the weights and the head's tensors."""
        raise NotImplementedError

    @property
    def adapts(self) -> bool:
        """False if training cannot change it."""
        return self.config is not None

    def features(self, pixel_values: Tensor, prefix: Tensor | None = None) -> Tensor:
        """What a head reads."""
        return self(pixel_values)

    def prefix(self, pixel_values: Tensor) -> Tensor:
        """The output of the layers that no trainable weight can change, from which a pass may go on."""
        raise NotImplementedError

    def read(self, sources: Sequence[ImageSource], progress: bool = False, disk_cache: bool = False) -> Images:
        """Images that will pass through the backbone more than once."""
        return Images(self, sources, progress)

    def prompts_with(self, prompts: list[str], names: Sequence[str]) -> list[str]:
        """The prompts, followed by those of more classes."""
        added = [class_prompt(self.blueprint.model.prompt, name) for name in names]
        return self.text.extended(prompts, added) if self.text else prompts + added

    def adapting(self, task: Task, memory: Tensors) -> Update:
        return Update(self)

    def weights(self) -> Tensors:
        """A copy, on the CPU, of all that training can change."""
        raise NotImplementedError

    def load_weights(self, weights: Tensors) -> None:
        raise NotImplementedError

    def folded_changes(self) -> dict[nn.Module, Tensor]:
        """Frozen layers whose weights tasks change all the same, each with the change so far."""
        return {}
