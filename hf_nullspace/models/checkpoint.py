"""Finding and loading a pretrained CLIP or SigLIP, and knowing it again later."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoTokenizer
from transformers.utils import logging

from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.files import is_path


@dataclass(frozen=True)
class Checkpoint:
    name_or_path: str
    """A Hub id, or an absolute path."""
    revision: str | None
    """The commit of a Hub id."""

    @classmethod
    def find(cls, name_or_path: str | os.PathLike[str], revision: str | None = None) -> "Checkpoint":
        """Pin a Hub id to its commit and check the kind of model, without fetching the weights."""
        name, path = os.fspath(name_or_path), Path(name_or_path).expanduser()
        if path.is_dir():
            require((path / "config.json").is_file(), f"The model folder {name!r} has no config.json.")
            checkpoint = cls(str(path.resolve()), None)
        else:
            require(not is_path(name_or_path), f"The model folder {name!r} does not exist.")
            with _loading(name):
                checkpoint = cls(name, HfApi().resolve_revision(name, revision=revision).resolved)
        model_type = checkpoint._load(AutoConfig).model_type
        require(model_type in ("clip", "siglip"), f"{name!r} is a {model_type} model, not a CLIP or SigLIP checkpoint.")
        return checkpoint

    def load_model(self) -> Any:
        # Without `dtype`, a checkpoint stored in 16 bits would load as such.
        model, report = self._load(AutoModel, dtype=torch.float32, output_loading_info=True)
        missing = sorted(report["missing_keys"])
        require(not missing, f"{self.name_or_path!r} lacks {len(missing)} weights, such as {missing[:3]}.")
        return model

    def load_tokenizer(self) -> Any:
        tokenizer = self._load(AutoTokenizer)
        # Given no files, transformers builds a tokenizer that reads every word as unknown.
        require(len(tokenizer) > len(tokenizer.all_special_ids), f"{self.name_or_path!r} has no tokenizer files.")
        return tokenizer

    def load_image_processor(self) -> Any:
        # The default backend depends on whether torchvision is installed.
        return self._load(AutoImageProcessor, backend="pil")

    def _load(self, auto_class: Any, **options: Any) -> Any:
        with _loading(self.name_or_path):
            return auto_class.from_pretrained(
                self.name_or_path, revision=self.revision, trust_remote_code=False, **options
            )


def fingerprint(model: nn.Module) -> str:
    """A digest of the first and last values of every weight. It ignores their names, which libraries change."""
    ends = (torch.cat([flat[:256], flat[-256:]]) for flat in (p.detach().flatten() for p in model.parameters()))
    return hashlib.sha256(b"".join(sorted(values.numpy().tobytes() for values in ends))).hexdigest()[:16]


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Name the model in any error, and silence the harmless token-id warnings of SigLIP's config."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        advice = "" if is_path(name) else "\nCheck the Hub id and revision, your access to it and the network."
        raise UsageError(f"Cannot load the model {name!r}: {first_line(error)}{advice}") from error
    finally:
        logging.set_verbosity(verbosity)
