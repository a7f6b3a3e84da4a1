"""Images decoded once and kept as uint8, and the training batches that are made from them."""

import math
import shutil
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from hf_nullspace.data.fitting import chunks, read_fitted, unreadable_message
from hf_nullspace.data.images import UNREADABLE, ImageSource, describe, open_rgb
from hf_nullspace.data.preprocessing import Preprocessing
from hf_nullspace.errors import require
from hf_nullspace.runtime.progress import progress_bar

_MAX_BYTES_IN_MEMORY = 2**30


def decode(sources: Sequence[ImageSource], preprocessing: Preprocessing, progress: bool = False) -> Tensor:
    """All images as one uint8 tensor (image, height, width, channel), memory-mapped if it is over 1 GiB.

    Images that share one size below the model's, such as CIFAR's, stay at that size and are enlarged batch by batch.
    All others are fitted to the model now.

    Raises:
        UsageError: Names the images that cannot be read.
    """
    with progress_bar(None, "Reading", progress, total=len(sources), unit="image") as bar:
        pixels = _decode_small(sources, preprocessing, bar) if len(sources) else None
        bar.n = 0
        if pixels is not None:
            return pixels
        pixels, faults = decode_fitted(sources, preprocessing, bar)
    require(not faults, unreadable_message([describe(sources[i], i) + f": {why}" for i, why in faults.items()]))
    return pixels


def keep_near(pixels_BHWC: Tensor, device: torch.device) -> Tensor:
    """Move the images to a GPU if they take under a tenth of its free memory."""
    fits = device.type == "cuda" and pixels_BHWC.nbytes < torch.cuda.mem_get_info(device)[0] / 10
    return pixels_BHWC.to(device) if fits else pixels_BHWC


class TrainingImages(torch.utils.data.Dataset):
    """A dataset that answers a batch of indices with a finished batch, so its collator is the identity.

    Args:
        more: Gives a batch's other entries, from its indices and its `pixel_values`.
    """

    def __init__(
        self,
        pixels_BHWC: Tensor,
        labels_B: Tensor,
        preprocessing: Preprocessing,
        min_crop_area: float,
        device: torch.device,
        more: Callable[[list[int], Tensor], dict[str, Tensor]] | None = None,
    ) -> None:
        self.pixels_BHWC = pixels_BHWC.cpu() if device.type == "cpu" else pixels_BHWC
        self.labels_B = labels_B.to(self.pixels_BHWC.device)
        self.preprocessing = preprocessing
        self.min_crop_area = min_crop_area
        self.device, self.more = device, more

    def __len__(self) -> int:
        return len(self.labels_B)

    def __getitems__(self, indices: list[int]) -> dict[str, Tensor]:
        rows = torch.tensor(indices).to(self.labels_B.device, non_blocking=True)
        pixels, labels = (data[rows].to(self.device, non_blocking=True) for data in (self.pixels_BHWC, self.labels_B))
        pixel_values = self.preprocessing(pixels, self.min_crop_area)
        return {
            "pixel_values": pixel_values,
            "labels": labels,
            **(self.more(indices, pixel_values) if self.more else {}),
        }

    @staticmethod
    def collate(batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return batch


def _decode_small(sources: Sequence[ImageSource], preprocessing: Preprocessing, bar: tqdm) -> Tensor | None:
    """The images at their own size, or None at the first one that is large, of another size or unreadable."""
    pixels = None
    for index, source in enumerate(sources):
        try:
            image = np.asarray(open_rgb(source, preprocessing.decoded_side))
        except UNREADABLE:
            return None
        if pixels is None and np.less(image.shape[:2], preprocessing.size).all():
            pixels = _allocate((len(sources), *image.shape))
        if pixels is None or image.shape != pixels.shape[1:]:
            return None
        pixels[index] = image
        bar.update()
    return torch.from_numpy(pixels)


def decode_fitted(
    sources: Sequence[ImageSource], preprocessing: Preprocessing, bar: tqdm | None = None
) -> tuple[Tensor, dict[int, str]]:
    """All images at the model's size, and why some cannot be read, by their index. Those are black."""
    pixels = _allocate((len(sources), *preprocessing.size, 3))

    def read(numbered: tuple[int, ImageSource]) -> str | None:
        index, source = numbered
        fitted = read_fitted(source, preprocessing)
        pixels[index] = 0 if isinstance(fitted, str) else fitted
        return fitted if isinstance(fitted, str) else None

    faults: dict[int, str] = {}
    # Pillow releases the interpreter lock while it decodes and resizes.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for chunk in chunks(enumerate(sources)):
            faults |= {index: why for (index, _), why in zip(chunk, pool.map(read, chunk), strict=True) if why}
            if bar is not None:
                bar.update(len(chunk))
    return torch.from_numpy(pixels), faults


def whole_batches(rows: Tensor, size: int, least: int = 2) -> list[Tensor]:
    """Batches of `size`. A last one of under `least`, too few for batch statistics, joins the one before."""
    batches = list(rows.split(size))
    return [*batches[:-2], torch.cat(batches[-2:])] if len(batches[-1]) < least else batches


def _allocate(shape: tuple[int, ...]) -> np.ndarray:
    if math.prod(shape) <= _MAX_BYTES_IN_MEMORY:
        return np.empty(shape, np.uint8)
    size, folder = math.prod(shape), tempfile.gettempdir()
    # On a full disk, a write to the mapped file would kill the process without a word.
    require(
        size < shutil.disk_usage(folder).free,
        f"The decoded images take {size / 1e9:.1f} GB, and {folder} has less free. Set TMPDIR to a larger disk.",
    )
    # The file has no name, so the images leave the disk with the last reference to them, even after a crash.
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.uint8, "w+", shape=shape)
