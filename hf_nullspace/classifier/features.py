"""The raw embeddings of a backbone that does not train, in constant memory and, for a run, through the disk cache."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from hf_nullspace.classifier.scoring import Scorer
from hf_nullspace.data.cache import chunks, decode_fitted, unreadable_message
from hf_nullspace.data.feature_cache import FeatureCache, image_content
from hf_nullspace.data.images import ImageSource, describe
from hf_nullspace.errors import UsageError
from hf_nullspace.models.encoder import Encoder

T = TypeVar("T")

# Raise it when a change to the package alters an embedding.
_CACHE_VERSION = 2


class FrozenFeatures:
    """Its results are on the CPU."""

    def __init__(self, scorer: Scorer, cached: bool, progress: bool) -> None:
        assert isinstance(scorer.encoder, Encoder)
        self.scorer, self.encoder, self.cached, self.progress = scorer, scorer.encoder, cached, progress

    def images(self, sources: Sequence[ImageSource], rows: Sequence[int], flipped: bool = False) -> Tensor:
        preprocessing = self.scorer.state.manifest.preprocessing

        def compute(chunk: list[tuple[int, ImageSource]]) -> Tensor:
            pixels, faults = decode_fitted([source for _, source in chunk], preprocessing)
            if faults:  # all of them are named, and not only this chunk's
                raise UsageError(unreadable_message(self._faults(sources)))
            return self.scorer.features(pixels.flip(2) if flipped else pixels)

        shown = tqdm(rows, "Embedding", unit="image", leave=False, delay=1, disable=not self.progress)
        conditions = {"preprocessing": asdict(preprocessing), "flipped": flipped}
        return self._rows(
            conditions, ((row, sources[row]) for row in shown), lambda item: image_content(item[1]), compute
        )

    @torch.no_grad()
    def texts(self, prompts: Sequence[str]) -> Tensor:
        def compute(chunk: list[Tensor]) -> Tensor:
            return torch.cat([self.encoder.eval().text_features(part) for part in torch.stack(chunk).split(64)])

        return self._rows({"text": True}, self.encoder.tokenize(prompts), lambda ids: bytes(ids.cpu().numpy()), compute)

    def _rows(
        self,
        conditions: dict[str, Any],
        inputs: Iterable[T],
        key: Callable[[T], bytes],
        compute: Callable[[list[T]], Tensor],
    ) -> Tensor:
        encoder, manifest = self.encoder, self.scorer.state.manifest
        model = {
            "version": _CACHE_VERSION,
            "base": asdict(manifest.base_model),
            "weights": manifest.base_fingerprint,
            "config": encoder.base.config.to_json_string(),
            "arithmetic": f"{encoder.device.type} {encoder.dtype} {torch.__version__}",
        }
        parts = (
            FeatureCache(model | conditions).rows(inputs, key, compute) if self.cached else map(compute, chunks(inputs))
        )
        return torch.cat([torch.zeros(0, encoder.embedding_size), *(part.cpu() for part in parts)])

    def _faults(self, sources: Sequence[ImageSource]) -> list[str]:
        named = []
        for chunk in chunks(enumerate(sources)):
            faults = decode_fitted([source for _, source in chunk], self.scorer.state.manifest.preprocessing)[1]
            named += [f"{describe(chunk[index][1], chunk[index][0])}: {why}" for index, why in faults.items()]
        return named
