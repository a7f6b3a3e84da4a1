"""One image, from wherever it is kept, as upright RGB."""

import os
from collections.abc import Mapping
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image, ImageOps

ImageSource = str | os.PathLike[str] | Image.Image | Mapping[str, Any]
"""A path, a PIL image, or an undecoded `datasets` image (a mapping of `bytes` and `path`)."""

UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
"""What Pillow raises for a missing, cut-off, foreign or absurdly large file."""


def open_rgb(source: ImageSource | None) -> Image.Image:
    """The image as a viewer shows it: turned by its EXIF tag, 16-bit levels scaled down, transparency on white."""
    if source is None:
        raise ValueError("the row has no image")
    if isinstance(source, Image.Image):
        return _as_rgb(source)
    file: Any = source
    if isinstance(file, Mapping):
        file = BytesIO(file["bytes"]) if file["bytes"] is not None else file["path"]
    with Image.open(file) as image:
        return _as_rgb(image)


def describe(source: ImageSource | None, index: int) -> str:
    path = source.get("path") if isinstance(source, Mapping) else source
    return os.fspath(path) if isinstance(path, str | os.PathLike) else f"image {index}"


def _as_rgb(original: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(original)
    if image.mode.startswith("I"):  # Pillow reads 16-bit grey as I;16 or, from some formats, as I
        levels = np.asarray(image)
        shift = 8 if image.mode != "I" or levels.max() > 255 else 0
        image = Image.fromarray((levels >> shift).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
