"""Images as a backbone reads them. What training cannot change is computed once: the pixels, and any frozen prefix."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakSet

import torch
from torch import Tensor

from hf_nullspace.data.cache import TrainingImages, decode, keep_near
from hf_nullspace.data.identity import Rows, short_digest
from hf_nullspace.data.images import ImageSource
from hf_nullspace.errors import require
from hf_nullspace.runtime.distributed import own_share, total
from hf_nullspace.runtime.memory import short_of_memory
from hf_nullspace.runtime.progress import progress_bar

if TYPE_CHECKING:
    from hf_nullspace.backbones.base import Backbone

# For all of a process's images together. The prefixes of any others are computed on each pass.
_MAX_PREFIX_BYTES = 2**31
_with_prefixes: WeakSet[Images] = WeakSet()


class Images:
    """
    Args:
        pixels: The images, decoded already, if they are to pass once.
    """

    def __init__(
        self, backbone: Backbone, sources: Sequence[ImageSource], progress: bool = False, pixels: Tensor | None = None
    ) -> None:
        self.backbone, self.sources, self.progress = backbone, sources, progress
        self._prefixes: dict[int, Tensor] = {}
        self._keeps_prefixes = pixels is None and backbone.prefix_bytes > 0
        if pixels is not None:
            self.pixels = pixels

    def __len__(self) -> int:
        return len(self.sources)

    @cached_property
    def pixels(self) -> Tensor:
        return keep_near(
            decode(self.sources, self.backbone.blueprint.preprocessing, self.progress), self.backbone.device
        )

    def load(self) -> object:
        """Read the images now, so that one that cannot be read shows before any long work."""
        return self.pixels

    def batch(self, rows: Tensor) -> dict[str, Tensor]:
        """The backbone's arguments for these images, uncropped."""
        pixels_BHWC = self.pixels[rows.to(self.pixels.device)].to(self.backbone.device, non_blocking=True)
        pixel_values = self.backbone.blueprint.preprocessing(pixels_BHWC)
        return {"pixel_values": pixel_values, **self._prefix(rows.tolist(), pixel_values)}

    def training_set(self, labels_N: Tensor, min_crop_area: float, in_workers: bool) -> TrainingImages:
        """A crop differs on each pass, and so has no prefix to keep. Workers have neither that nor a GPU."""
        device = torch.device("cpu") if in_workers else self.backbone.device
        more = None if in_workers or min_crop_area < 1 else self._prefix
        return TrainingImages(self.pixels, labels_N, self.backbone.blueprint.preprocessing, min_crop_area, device, more)

    @torch.no_grad()
    def features(self, rows: Tensor | None = None, sizes: list[int] | None = None) -> Tensor:
        """What a head reads of these images, or of all, on the backbone's device.

        Args:
            sizes: Those of the batches, where they matter.
        """
        backbone = self.backbone.eval()
        rows = torch.arange(len(self)) if rows is None else rows
        z_BD = torch.empty(len(rows), backbone.feature_size, device=backbone.device)
        parts = list(zip(*(t.split(sizes or backbone.eval_batch) for t in (rows, z_BD)), strict=True))
        shown = progress_bar(parts if len(rows) else [], "Embedding", self.progress, unit="batch")
        with short_of_memory(f"Lower per_device_eval_batch_size, which is {backbone.eval_batch}."):
            for part, out_BD in shown:
                out_BD.copy_(backbone.features(**self.batch(part)))
        require(
            z_BD.isfinite().all(), "The model's embeddings are not finite. Lower the learning rate, or leave out fp16."
        )
        return z_BD

    def shared_features(self) -> Tensor:
        """`features` of all images, on the CPU. Every process calls it, and computes a share."""
        own = torch.tensor(own_share(range(len(self))), dtype=torch.long)
        part_BD = self.features(own)
        if len(own) == len(self):
            return total(part_BD)
        return total(part_BD.new_zeros(len(self), part_BD.shape[1]).index_copy_(0, own.to(part_BD.device), part_BD))

    def coarse_colours(self) -> Tensor:
        """Each image's mean log brightness in a 4 × 4 grid, by channel, from a sample of its pixels. On the CPU."""
        # Filled in place: small results between large temporaries would keep the allocator from reusing those.
        colours_NP, start = torch.empty(len(self), 4, 4, 3), 0
        for pixels_BHWC in self._decoded():
            rows, columns = (torch.linspace(0, side - 1, 32).long() for side in pixels_BHWC.shape[1:3])
            levels = (pixels_BHWC[:, rows][:, :, columns] + 8.0).log_()
            colours_NP[start : start + len(levels)] = levels.reshape(-1, 4, 8, 4, 8, 3).mean((2, 4))
            start += len(levels)
        return colours_NP.flatten(1)

    def digests(self) -> Tensor:
        """A number for each image, from its decoded pixels."""
        return torch.tensor([short_digest(image.tobytes()) for part in self._decoded() for image in part.cpu().numpy()])

    def keep(self, rows: Tensor) -> None:
        """Drop all other images. `rows` are in order, and `load` is all that has been called."""
        if len(rows) < len(self):
            self.sources = Rows(self.sources, rows.tolist())
            self._keep(rows)

    def _keep(self, rows: Tensor) -> None:
        for target, part in zip(self.pixels[: len(rows)].split(256), rows.split(256), strict=True):
            target.copy_(self.pixels[part])  # in place, since they may fill the memory
        self.pixels = self.pixels[: len(rows)]

    def _decoded(self) -> Iterable[Tensor]:
        return self.pixels.split(256)

    def _prefix(self, rows: list[int], pixel_values: Tensor) -> dict[str, Tensor]:
        if not self._keeps_prefixes:
            return {}
        new = {}
        if missing := [place for place, row in enumerate(rows) if row not in self._prefixes]:
            new = dict(
                zip((rows[place] for place in missing), self.backbone.prefix(pixel_values[missing]), strict=True)
            )
            _with_prefixes.add(self)
            used = sum(len(images._prefixes) * images.backbone.prefix_bytes for images in _with_prefixes)
            if used < _MAX_PREFIX_BYTES:
                self._prefixes |= new
        return {"prefix": torch.stack([new[row] if row in new else self._prefixes[row] for row in rows])}
