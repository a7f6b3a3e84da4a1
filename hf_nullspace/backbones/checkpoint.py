"""Finding and loading a pretrained backbone, and knowing it again later."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from huggingface_hub import HfApi
from PIL.Image import Resampling
from safetensors import SafetensorError
from torch import nn
from transformers import CONFIG_MAPPING, MODEL_MAPPING, AutoConfig, AutoImageProcessor, AutoModel, AutoTokenizer
from transformers.utils import logging

from hf_nullspace.backbones.conv.trunks import ARCHITECTURES
from hf_nullspace.backbones.modeling_nullspace_classifier import drop_pooler
from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.files import is_absolute, is_path
from hf_nullspace.registry import CONV_NETS
from hf_nullspace.runtime.network import NETWORK_ERRORS, hub_or_cache, resolve_commit

BUNDLED_BASE = "base_model"
"""Both the subfolder of a base model that was uploaded with a classifier, and its name in that manifest."""
_MAX_LAYERS, _TIMM = 256, "timm_wrapper"
_WITH_TEXT = ("clip", "siglip")


@dataclass(frozen=True)
class Checkpoint:
    name_or_path: str
    """A Hub id, an absolute path, or the name of a conv net, which starts from random weights."""
    revision: str | None
    """The commit of a Hub id."""
    model_type: str
    subfolder: str = ""
    """Set for a base model that was uploaded along with a classifier."""

    def require_safe(self) -> None:
        """For one that a saved model names. It may lead to the Hub, or to an absolute path, and nowhere else."""
        name = self.name_or_path
        known = self.model_type in CONFIG_MAPPING or self.is_conv
        require(known, f"its base model is of the unknown kind {self.model_type!r}.")
        if self.revision:
            plain = re.fullmatch("[0-9a-f]{40}", self.revision) and not is_path(name)
        else:
            plain = self.is_conv or name == BUNDLED_BASE or is_absolute(name)
        require(
            plain and self.subfolder in ("", BUNDLED_BASE),
            f"its base model {name!r} is neither a commit on the Hub nor an absolute path.",
        )

    @classmethod
    def find(cls, name_or_path: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
        """Pin a Hub id to its commit and check the kind of model, without fetching the weights."""
        name, path = os.fspath(name_or_path), Path(name_or_path).expanduser()
        if name_or_path in CONV_NETS:
            require(revision is None, f"{name} starts from random weights, so it has no model_revision.")
            return cls(name, None, name)
        if path.is_dir():
            require((path / "config.json").is_file(), f"The model folder {name!r} has no config.json.")
            name, revision = str(path.resolve()), None
        else:
            require(not is_path(name_or_path), f"The model folder {name!r} does not exist.")
            with loading(name):
                revision = resolve_commit(name, revision)
        config = cls(name, revision, "")._load(AutoConfig)
        with loading(name):
            _model_class(config)
        return cls(name, revision, config.model_type)

    def moved_to(self, name_or_path: str | os.PathLike[str]) -> Checkpoint:
        moved = Checkpoint.find(name_or_path)
        require(not (self.is_conv or moved.is_conv), "base_model is for pretrained backbones; a conv net has none.")
        return moved

    @property
    def is_conv(self) -> bool:
        return self.model_type in CONV_NETS

    @property
    def is_bundled(self) -> bool:
        """True for weights that no Hub id names, so that an upload must bring them along."""
        return not (self.hub_id or self.is_conv)

    @property
    def is_folder(self) -> bool:
        return not self.is_conv and is_path(self.name_or_path)

    @property
    def has_text(self) -> bool:
        return self.model_type in _WITH_TEXT

    @property
    def hub_id(self) -> str | None:
        """The id, if the checkpoint is a Hub repository of its own."""
        return self.name_or_path if self.revision and not self.subfolder else None

    def load_model(self) -> Any:
        config = self._load(AutoConfig)
        require(config.model_type == self.model_type, f"{self.name_or_path!r} is not a {self.model_type} model.")
        # A config may name an attention kernel, which transformers would fetch and run.
        attention = "sdpa" if _model_class(config)._supports_sdpa else "eager"
        # Without `dtype`, a 16-bit file would load as such.
        options = {"dtype": torch.float32, "attn_implementation": attention, "output_loading_info": True}
        if BUNDLED_BASE in (self.subfolder, Path(self.name_or_path).name):
            options["use_safetensors"] = True  # a saved model holds no pickle
        model, report = self._load(AutoModel, **options)
        dropped = "pooler." if drop_pooler(model) else "\0"
        missing = sorted(key for key in report["missing_keys"] if not key.startswith(dropped))
        require(not missing, f"{self.name_or_path!r} lacks {len(missing)} weights, such as {missing[:3]}.")
        if hasattr(model.config, "mask_ratio"):  # a masked autoencoder would drop most of each image
            model.config.mask_ratio = 0.0
        return model

    def load_tokenizer(self) -> Any:
        tokenizer = self._load(AutoTokenizer)
        # Given no files, transformers builds a tokenizer that reads every word as unknown.
        require(len(tokenizer) > len(tokenizer.all_special_ids), f"{self.name_or_path!r} has no tokenizer files.")
        return tokenizer

    def load_image_processor(self) -> Any:
        if self.is_conv:
            from transformers import ViTImageProcessorPil  # it resizes to a square and normalises, no more

            net = ARCHITECTURES[self.model_type]
            size = dict.fromkeys(("height", "width"), net.image_size)
            return ViTImageProcessorPil(size=size, image_mean=net.mean, image_std=net.std, resample=Resampling.BICUBIC)
        # The default backend depends on whether torchvision is installed.
        return self._load(AutoImageProcessor, **({} if self.model_type == _TIMM else {"backend": "pil"}))

    def _load(self, auto_class: Any, **options: Any) -> Any:
        require(
            self.revision or Path(self.name_or_path).is_dir(),
            f"The base model's folder {self.name_or_path} does not exist. If it has moved, pass base_model.",
        )
        with loading(self.name_or_path):
            name, revision = self.name_or_path, self.revision
            if self.subfolder:  # given the repository, transformers would find the adapter at its root
                wanted, unwanted = f"{self.subfolder}/*", None if auto_class is AutoTokenizer else "*token*"
                root = HfApi().snapshot_download(
                    name, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted
                )
                name, revision = f"{root}/{self.subfolder}", None
            if auto_class is AutoModel and revision is None:
                _require_weights_for_config(Path(name))
            return auto_class.from_pretrained(name, revision=revision, trust_remote_code=False, **options)


def _model_class(config: Any) -> Any:
    if config.model_type == _TIMM:
        require(find_spec("timm"), "it is one of timm's, which needs the extra: pip install 'hf-nullspace[timm]'.")
    kind: Any = MODEL_MAPPING.get(type(config), None)
    kind = kind[0] if isinstance(kind, tuple) else kind
    sees = kind and (kind.main_input_name == "pixel_values" or "vision_config" in config.sub_configs)
    require(sees, f"it is a {config.model_type} model, which embeds no images.")
    return kind


def _require_weights_for_config(folder: Path) -> None:
    """transformers allocates whatever a config asks for, and only then reports that the files lack it."""
    config: Any = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for tower in [config, *(getattr(config, key) for key in config.sub_configs)]:
        depth = max(getattr(tower, "num_hidden_layers", 0), sum(getattr(tower, "depths", None) or []))
        require(depth <= _MAX_LAYERS, f"it has over {_MAX_LAYERS} layers.")
    with torch.device("meta"):
        count = AutoModel.from_config(config, attn_implementation="eager").num_parameters()
    size = sum(path.stat().st_size for path in folder.iterdir() if path.suffix in (".safetensors", ".bin"))
    require(count <= size, f"its config.json asks for {count:,} weights, and its weight files have {size:,} bytes.")


def load_verified(checkpoint: Checkpoint, expected: str) -> Any:
    """Load a base model, whose weights must be those that a classifier was trained on."""
    model = checkpoint.load_model()
    actual = fingerprint(model)
    require(
        expected in (actual, actual.partition("-")[0]),
        f"The model was trained on weights with the fingerprint {expected}, but the weights now at "
        f"{checkpoint.name_or_path} differ ({actual}).",
    )
    return model


def fingerprint(model: nn.Module) -> str:
    """A digest of the ends of every weight, and a checksum of all values. It ignores names, which libraries change."""
    weights = [parameter.detach().flatten() for parameter in model.parameters()]
    ends = sorted(torch.cat([flat[:256], flat[-256:]]).numpy().tobytes() for flat in weights)
    checksum = sum(int(flat.numpy().view(np.uint32).sum(dtype=np.uint32)) for flat in weights) % 2**32
    return f"{hashlib.sha256(b''.join(ends)).hexdigest()[:16]}-{checksum:08x}"


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Name the model in any error, and silence the harmless token-id warnings of SigLIP's config."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with nullcontext() if is_path(name) else hub_or_cache(name):
            yield
    except UsageError as error:
        raise UsageError(f"Cannot load the model {name!r}: {first_line(error)}") from error
    except ImportError as error:
        advice = "Checkpoints of timm need the extra: pip install 'hf-nullspace[timm]'."
        raise UsageError(f"Cannot load the model {name!r}: {first_line(error)}\n{advice}") from error
    except (*NETWORK_ERRORS, ValueError, RuntimeError, SafetensorError, UnpicklingError) as error:
        advice = "" if is_path(name) else "\nCheck the Hub id and revision, your access to it and the network."
        raise UsageError(f"Cannot load the model {name!r}: {first_line(error)}{advice}") from error
    finally:
        logging.set_verbosity(verbosity)
