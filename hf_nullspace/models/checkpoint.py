"""Finding and loading a pretrained backbone, and knowing it again later."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import torch
from huggingface_hub import HfApi
from PIL.Image import Resampling
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoTokenizer
from transformers.utils import logging

from hf_nullspace.catalog import CONV_NETS
from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.files import is_path
from hf_nullspace.models.conv_trunks import ARCHITECTURES

NETWORK_ERRORS = (OSError, httpx2.HTTPError)
_WITH_TEXT, _VISION_ONLY = ("clip", "siglip"), ("vit", "dinov2")


@dataclass(frozen=True)
class Checkpoint:
    name_or_path: str
    """A Hub id, an absolute path, or the name of a conv net, which starts from random weights."""
    revision: str | None
    """The commit of a Hub id."""
    model_type: str
    subfolder: str = ""
    """Set for a base model that was uploaded along with a classifier."""

    @classmethod
    def find(cls, name_or_path: str | os.PathLike[str], revision: str | None = None) -> "Checkpoint":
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
                revision = HfApi().resolve_revision(name, revision=revision).resolved
        model_type = cls(name, revision, "")._load(AutoConfig).model_type
        require(
            model_type in _WITH_TEXT + _VISION_ONLY,
            f"{name!r} is a {model_type} model, not a CLIP, SigLIP, ViT or DINOv2 checkpoint.",
        )
        return cls(name, revision, model_type)

    @property
    def is_conv(self) -> bool:
        return self.model_type in CONV_NETS

    @property
    def has_text(self) -> bool:
        return self.model_type in _WITH_TEXT

    @property
    def hub_id(self) -> str | None:
        """The id, if the checkpoint is a Hub repository of its own."""
        return self.name_or_path if self.revision and not self.subfolder else None

    def load_model(self) -> Any:
        # ViT's pooler is not in classification checkpoints. Without `dtype`, a 16-bit file would load as such.
        options = {"add_pooling_layer": False} if self.model_type == "vit" else {}
        model, report = self._load(AutoModel, dtype=torch.float32, output_loading_info=True, **options)
        missing = sorted(report["missing_keys"])
        require(not missing, f"{self.name_or_path!r} lacks {len(missing)} weights, such as {missing[:3]}.")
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
        return self._load(AutoImageProcessor, backend="pil")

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
            return auto_class.from_pretrained(name, revision=revision, trust_remote_code=False, **options)


def load_verified(checkpoint: Checkpoint, trained_on: Checkpoint, expected: str) -> Any:
    """Load a base model, whose weights must be those that a classifier was trained on."""
    model = checkpoint.load_model()
    require(
        fingerprint(model) == expected,
        f"The model was trained on {trained_on.name_or_path} (fingerprint {expected}), but the weights now at "
        f"{checkpoint.name_or_path} differ ({fingerprint(model)}).",
    )
    return model


def fingerprint(model: nn.Module) -> str:
    """A digest of the first and last values of every weight. It ignores their names, which libraries change."""
    ends = (torch.cat([flat[:256], flat[-256:]]) for flat in (p.detach().flatten() for p in model.parameters()))
    return hashlib.sha256(b"".join(sorted(values.numpy().tobytes() for values in ends))).hexdigest()[:16]


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Name the model in any error, and silence the harmless token-id warnings of SigLIP's config."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except (*NETWORK_ERRORS, ValueError, SafetensorError) as error:
        advice = "" if is_path(name) else "\nCheck the Hub id and revision, your access to it and the network."
        raise UsageError(f"Cannot load the model {name!r}: {first_line(error)}{advice}") from error
    finally:
        logging.set_verbosity(verbosity)
