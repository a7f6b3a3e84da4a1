"""Any image checkpoint of transformers, frozen, with any PEFT adapter or with none.

Shapes: B images, T tokens, D a width.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from hf_nullspace.backbones.adapters import adapter_config, config_values, read_config
from hf_nullspace.backbones.base import Backbone, Blueprint, FileReader, Files, Tensors, Update
from hf_nullspace.backbones.checkpoint import Checkpoint, fingerprint, load_verified
from hf_nullspace.backbones.folding import FoldedUpdate, Folding, rank_of
from hf_nullspace.backbones.frozen import FrozenImages
from hf_nullspace.backbones.images import Images
from hf_nullspace.backbones.modeling_nullspace_classifier import pooled
from hf_nullspace.backbones.sizing import fit_to_size
from hf_nullspace.backbones.speedups import speed_up
from hf_nullspace.backbones.stack import Pass, find_stack, layer_at, passing, steer
from hf_nullspace.backbones.task import Task
from hf_nullspace.backbones.task_scaling import is_scaling, scaling_state, shape_scalings
from hf_nullspace.backbones.text import TextTower
from hf_nullspace.backbones.weights import copy_to_cpu, require_fitting
from hf_nullspace.data.images import ImageSource
from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.registry import CONV_NETS
from hf_nullspace.runtime.hardware import Hardware

ADAPTER, ADAPTER_CONFIG, HEAD = "adapter_model.safetensors", "adapter_config.json", "head.safetensors"
_PLAIN_TOWERS = ("vit", "dinov2", "clip_vision_model", "siglip_vision_model")


class PretrainedBackbone(Backbone):
    """Takes over `model`. Its layers compute in the hardware's format; adapter weights and embeddings are float32."""

    def __init__(
        self, blueprint: Blueprint, config: Any, hardware: Hardware, settings: Mapping[str, Any], model: Any
    ) -> None:
        super().__init__(blueprint, config, hardware, settings)
        model.requires_grad_(False)
        tower = getattr(model, "vision_model", model)
        self._options = fit_to_size(tower, blueprint.model.image_size)
        stack = found[1] if (found := find_stack(tower)) else []
        self._stack, self.is_compiled = list(stack), False
        text = find_stack(model.text_model) if blueprint.base_model.has_text else None
        self.network = _with_adapter(model, config, settings["seed"]) if config else model
        self.folding = Folding(self.network) if blueprint.model.adapter_max_rank else None
        speed_up(model, [*stack, *(text[1] if text else [])], self.device, self.dtype)
        if self.folding:
            self.folding.switch(False)
        self.to(self.device).eval()
        self.text = TextTower(self.base, blueprint.base_model, self.dtype) if blueprint.base_model.has_text else None

        depth = blueprint.model.head_depth
        self.token_layer = layer_at(depth, len(stack)) if depth and len(stack) > 1 else None
        self._cut = min(self._first_adapted(), self.token_layer or len(stack))
        if self._cut or self.token_layer:
            steer(stack)  # type: ignore[arg-type]
        self._measure()

    @classmethod
    def start(cls, blueprint: Blueprint, peft_config: Any, hardware: Hardware, settings: Mapping[str, Any]) -> Self:
        model = blueprint.base_model.load_model()
        blueprint = replace(blueprint, base_fingerprint=fingerprint(model))
        return cls(blueprint, adapter_config(blueprint.model, model, peft_config), hardware, settings, model)

    @classmethod
    def load(cls, blueprint: Blueprint, config: Any, hardware: Hardware, settings: Mapping[str, Any]) -> Self:
        return cls(
            blueprint, config, hardware, settings, load_verified(blueprint.base_model, blueprint.base_fingerprint)
        )

    @staticmethod
    def require_fitting(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
        for key in ("scramble_pixels", "eval_batch_statistics"):
            require(not settings.get(key), f"{key} is for the conv nets: {', '.join(CONV_NETS)}.")

    @staticmethod
    def files(blueprint: Blueprint, config: Any, weights: Tensors, head: Tensors, tasks: list[list[str]]) -> Files:
        scalings = {name: tensor for name, tensor in weights.items() if is_scaling(name)}
        if config is None:
            return {HEAD: head}
        adapter, base = {name: weights[name] for name in weights.keys() - scalings.keys()}, blueprint.base_model
        values = config_values(saved_config(blueprint, config, adapter))
        values |= {"base_model_name_or_path": base.name_or_path, "revision": base.revision, "inference_mode": True}
        return {ADAPTER: adapter, HEAD: head | scalings, ADAPTER_CONFIG: values}

    @staticmethod
    def from_files(blueprint: Blueprint, reader: FileReader, num_tasks: int) -> tuple[Any, Tensors, Tensors]:
        head, settings = reader.tensors(HEAD), blueprint.model
        if settings.adapter == "none":
            return None, {}, head
        values, weights = reader.json(ADAPTER_CONFIG), reader.tensors(ADAPTER)
        with reader.checking(ADAPTER_CONFIG):
            config = read_config(values, {name: tensor.shape for name, tensor in weights.items()})
            if settings.adapter_max_rank:
                require(config.peft_type == "LORA", "it is not a LoRA.")
                config.r, config.lora_alpha = (
                    settings.adapter_bottleneck,
                    settings.adapter_bottleneck * settings.adapter_scale,
                )
        return config, weights | {name: head.pop(name) for name in list(head) if is_scaling(name)}, head

    @property
    def base(self) -> Any:
        return self.network.get_base_model() if self.config else self.network

    @property
    def vision_tower(self) -> Any:
        return getattr(self.base, "vision_model", self.base)

    @property
    def takes_fewer_tokens(self) -> bool:
        """Whether any tokens but the first may be left out of a prefix. Other towers' layers read their positions."""
        tower = getattr(self.vision_tower, "timm_model", self.vision_tower)
        plain = tower is self.vision_tower and tower.config.model_type in _PLAIN_TOWERS
        return self._cut > 0 and (plain or type(tower).__name__ == "VisionTransformer")

    def forward(self, pixel_values: Tensor, prefix: Tensor | None = None) -> Tensor:
        return self._embed(pixel_values, prefix)[0]

    def features(self, pixel_values: Tensor, prefix: Tensor | None = None) -> Tensor:
        """With a `head_depth`, the unit embedding and, from the same pass, the unit mean of that layer's tokens."""
        z_BD, tokens_BTD = self._embed(pixel_values, prefix, self.token_layer)
        if self.token_layer is None:
            return z_BD
        return torch.cat([nn.functional.normalize(part, dim=1) for part in (z_BD, tokens_BTD.float().mean(1))], 1)

    @torch.no_grad()
    def prefix(self, pixel_values: Tensor) -> Tensor:
        training = self.vision_tower.training
        with self._autocast(), passing(Pass(watched=self._cut, stop=True)) as run:
            (self.eval() if training else self).vision_tower(pixel_values, **self._options)
        if training:
            self.train()
        return run.seen_BTD

    def read(self, sources: Sequence[ImageSource], progress: bool = False, disk_cache: bool = False) -> Images:
        return Images(self, sources, progress) if self.adapts else FrozenImages(self, sources, progress, disk_cache)

    def adapting(self, task: Task, memory: Tensors) -> Update:
        settings = task.settings
        if self.adapts and not self.is_compiled and self.hardware.wants_compiling(settings, len(task.labels)):
            self.compile_layers(settings.get("torch_compile_backend"), settings.get("torch_compile_mode"))
        return FoldedUpdate(self, self.folding, task, memory) if self.folding else Update(self)

    def compile_layers(self, backend: str | None, mode: str | None) -> None:
        """Compile the vision layers one by one: they share their code, so all but the first reuse its graph."""
        for layer in self._stack:
            layer.forward = torch.compile(layer.forward, backend=backend or "inductor", mode=mode)
        self.is_compiled = True

    def train(self, mode: bool = True) -> Self:
        """The frozen running statistics of a ResNet's norms stay as they are."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._NormBase):
                module.eval()
        return self

    def weights(self) -> Tensors:
        """The adapter's, under the names of PEFT's files, and any task scalings."""
        if self.folding or not self.config:
            return dict(self.folding.served) if self.folding else {}
        # PEFT would otherwise ask the Hub whether the vocabulary has changed.
        state = get_peft_model_state_dict(self.network, save_embedding_layers=False)
        adapter = {name: tensor for name, tensor in state.items() if not is_scaling(name)}
        return copy_to_cpu(adapter | scaling_state(self.network))

    def load_weights(self, weights: Tensors) -> None:
        if self.folding:
            require_fitting(weights, self.folding.shapes(rank_of(weights)))
            self.folding.serve(weights)
        elif self.config:
            scalings = {name: tensor for name, tensor in weights.items() if is_scaling(name)}
            shape_scalings(self.network, {name: tensor.shape for name, tensor in scalings.items()})
            require_fitting(weights, self.weights())
            set_peft_model_state_dict(self.network, {name: weights[name] for name in weights.keys() - scalings.keys()})
            self.network.load_state_dict(scalings, strict=False)

    def folded_changes(self) -> dict[nn.Module, Tensor]:
        if not (folding := self.folding):
            return {}
        return {layer: folding.change(name, folding.served) for name, layer in folding.layers.items()}

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def _embed(self, pixel_values: Tensor, prefix: Tensor | None, watched: int | None = None) -> tuple[Tensor, Tensor]:
        with self._autocast(), passing(Pass(0 if prefix is None else self._cut, prefix, watched)) as run:
            z_BD = pooled(self.vision_tower(pixel_values, **self._options)).float()
        with torch.autocast(self.device.type, enabled=False):
            return getattr(self.base, "visual_projection", nn.Identity())(z_BD), run.seen_BTD

    def _first_adapted(self) -> int:
        """The first layer of the stack that training can change; 0 if it can change the tower outside the stack."""
        owners = {module: index for index, layer in enumerate(self._stack) for module in layer.modules()}
        adapted = [
            module
            for module in self.vision_tower.modules()
            if isinstance(module, BaseTunerLayer) or any(p.requires_grad for p in module.parameters(recurse=False))
        ]
        return min((owners.get(module, 0) for module in adapted), default=0)

    @torch.no_grad()
    def _measure(self) -> None:
        """One blank image gives the sizes, and shows whether the network takes such images at all."""
        size, name = self.blueprint.preprocessing.size, self.blueprint.base_model.name_or_path
        try:
            z_1D, tokens_1TD = self._embed(
                torch.zeros(1, 3, *size, device=self.device), None, self.token_layer or self._cut
            )
        except (RuntimeError, ValueError, TypeError, AssertionError, AttributeError) as error:
            raise UsageError(f"{name} takes no images of {size}: {first_line(error)}") from error
        if tokens_1TD is None or tokens_1TD.dim() != 3:
            self.token_layer, self._cut = None, 0
        self.size = z_1D.shape[1]
        self.feature_size = self.size + (tokens_1TD.shape[2] if self.token_layer else 0)
        self.prefix_bytes = tokens_1TD.numel() * 4 if self._cut else 0


def saved_config(blueprint: Blueprint, config: Any, weights: Tensors) -> Any:
    """The config under which stock PEFT loads these weights. A folded LoRA has its own rank, and its scale in B."""
    rank = rank_of(weights)
    return replace(config, r=rank, lora_alpha=rank, use_rslora=False) if blueprint.model.adapter_max_rank else config


def _with_adapter(model: Any, config: Any, seed: int) -> Any:
    # With `auto_mapping`, `AutoPeftModel` can load a saved adapter.
    config.auto_mapping = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    config.base_model_name_or_path = None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            return get_peft_model(model, config)
        except UsageError:
            raise
        except (ValueError, TypeError) as error:
            raise UsageError(f"The adapter does not fit the model: {first_line(error)}") from error
