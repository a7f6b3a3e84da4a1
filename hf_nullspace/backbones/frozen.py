"""The embeddings of a backbone that does not train, in constant memory and, for a run, through the disk cache."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from hf_nullspace.backbones.images import Images
from hf_nullspace.data.cache import chunks, decode, decode_fitted, unreadable_message
from hf_nullspace.data.feature_cache import FeatureCache
from hf_nullspace.data.images import ImageSource, describe, image_content
from hf_nullspace.errors import UsageError
from hf_nullspace.runtime.progress import progress_bar

# Raise it when a change to the package alters an embedding.
_CACHE_VERSION = 3


class FrozenImages(Images):
    """No pixel is kept, and each image's features are computed once."""

    def __init__(
        self, backbone: Any, sources: Sequence[ImageSource], progress: bool, disk_cache: bool, flipped: bool = False
    ) -> None:
        super().__init__(backbone, sources, progress)
        self.disk_cache, self.flipped = disk_cache, flipped
        self._z_ND = torch.empty(len(sources), backbone.feature_size)
        self._known_N = torch.zeros(len(sources), dtype=torch.bool)

    def load(self) -> object:
        return self.features()

    def mirrored(self) -> FrozenImages:
        return FrozenImages(self.backbone, self.sources, self.progress, self.disk_cache, flipped=True)

    def features(self, rows: Tensor | None = None, sizes: list[int] | None = None) -> Tensor:
        rows = torch.arange(len(self)) if rows is None else rows
        if len(new := rows[~self._known_N[rows]]):
            shown = progress_bar(new.tolist(), "Embedding", self.progress, unit="image")
            conditions = {"preprocessing": asdict(self.backbone.blueprint.preprocessing), "flipped": self.flipped}
            sources = (self.sources[row] for row in shown)
            self._z_ND[new], self._known_N[new] = self._cached(conditions, sources, image_content, self._embed), True
        return self._z_ND[rows].to(self.backbone.device)

    @torch.no_grad()
    def text_features(self, prompts: Sequence[str]) -> Tensor:
        """The prompts' raw embeddings, on the CPU, through the same cache."""
        text = self.backbone.eval().text
        assert text

        def compute(chunk: list[Tensor]) -> Tensor:
            return torch.cat([text.features(part) for part in torch.stack(chunk).split(64)])

        return self._cached({"text": True}, text.tokenize(prompts), lambda ids: bytes(ids.cpu().numpy()), compute)

    def _keep(self, rows: Tensor) -> None:
        self._z_ND, self._known_N = self._z_ND[rows], self._known_N[rows]

    def _decoded(self) -> Iterable[Tensor]:
        return (decode(chunk, self.backbone.blueprint.preprocessing) for chunk in chunks(self.sources))

    def _embed(self, chunk: list[ImageSource]) -> Tensor:
        pixels, faults = decode_fitted(chunk, self.backbone.blueprint.preprocessing)
        if faults:  # all of them are named, and not only this chunk's
            raise UsageError(unreadable_message(self._faults()))
        return Images(self.backbone, chunk, pixels=pixels.flip(2) if self.flipped else pixels).features()

    def _cached[T](
        self,
        conditions: dict[str, Any],
        inputs: Iterable[T],
        key: Callable[[T], bytes],
        compute: Callable[[list[T]], Tensor],
    ) -> Tensor:
        backbone: Any = self.backbone
        model = {
            "version": _CACHE_VERSION,
            "base": asdict(backbone.blueprint.base_model),
            "weights": backbone.blueprint.base_fingerprint,
            "config": backbone.base.config.to_json_string(),
            "head_depth": backbone.blueprint.model.head_depth,
            "arithmetic": f"{backbone.device.type} {backbone.dtype} {torch.__version__}",
        }
        cache = FeatureCache(model | conditions) if self.disk_cache else None
        return torch.cat(
            [part.cpu() for part in (cache.rows(inputs, key, compute) if cache else map(compute, chunks(inputs)))]
        )

    def _faults(self) -> list[str]:
        named = []
        for chunk in chunks(enumerate(self.sources)):
            faults = decode_fitted([source for _, source in chunk], self.backbone.blueprint.preprocessing)[1]
            named += [f"{describe(chunk[index][1], chunk[index][0])}: {why}" for index, why in faults.items()]
        return named
