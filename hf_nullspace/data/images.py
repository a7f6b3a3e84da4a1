"""One image, from wherever it is kept, as upright RGB."""

import os
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, BinaryIO, Union

import numpy as np
from PIL import ExifTags, Image, ImageCms, JpegImagePlugin

from hf_nullspace.data.arrays import array_image, eight_bits, is_array, is_batch
from hf_nullspace.errors import require

if TYPE_CHECKING:
    from torch import Tensor

ImageSource = Union[str, os.PathLike[str], Image.Image, Mapping[str, Any], np.ndarray, "Tensor", BinaryIO]
"""A path, a PIL image, an undecoded `datasets` image (a mapping of `bytes` and `path`), pixels, or an open file."""

MAX_PIXELS = 250_000_000
UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError)
"""What Pillow raises for a missing, cut-off, foreign or absurdly large file."""
COMMON_FORMATS = ("JPEG", "JPEG-WITHOUT-DPI", "PNG", "WEBP", "AVIF", "TIFF", "GIF")
# Of Pillow's other readers, one starts Ghostscript.
_FORMATS = (*COMMON_FORMATS, "BMP", "JPEG2000", "PPM", "TGA")
# Threads decode a list in which one open file may stand twice.
_OPEN_FILES = Lock()

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class _JpegWithoutDpi(JpegImagePlugin.JpegImageFile):
    """Pillow refuses a whole photo if the resolution in its EXIF data is empty."""

    def _read_dpi_from_exif(self) -> None:
        pass


Image.register_open("JPEG-WITHOUT-DPI", _JpegWithoutDpi, lambda start: start.startswith(b"\xff\xd8\xff"))


def each_image(images: Any) -> Iterable[ImageSource]:
    """One image, a batch of pixels or any iterable of images, as an iterable of images."""
    if is_array(images):
        return images if is_batch(images) else [images]
    several = isinstance(images, Iterable) and not isinstance(images, str | bytes | bytearray | Mapping)
    return images if several and not hasattr(images, "read") else [images]


def open_rgb(source: ImageSource | None, least_side: int | None = None) -> Image.Image:
    """The image as a viewer shows it: turned by its EXIF tag, in 8-bit sRGB, with transparency on white.

    Args:
        least_side: A JPEG file may be decoded at a half to an eighth of its size, as long as no side falls below this.
    """
    if source is None:
        raise ValueError("the row has no image")
    if isinstance(source, Image.Image):
        return _as_rgb(source)
    if is_array(source):
        return _as_rgb(array_image(source))
    with Image.open(_file(source), formats=_FORMATS) as image:
        _require_within_limit(image)
        if least_side:
            image.draft(None, (least_side, least_side))
        return _as_rgb(image)


def describe(source: ImageSource | None, index: int) -> str:
    path = source.get("path") if isinstance(source, Mapping) else getattr(source, "name", None)
    path = source if isinstance(source, str | os.PathLike) else path
    return os.fspath(path) if isinstance(path, str | os.PathLike) else f"image {index}"


def image_content(source: ImageSource | None) -> bytes:
    """What identifies an image, wherever it lies. All that cannot be read share a key, which never gets a value."""
    if isinstance(source, Image.Image):
        return repr((image := open_rgb(source)).size).encode() + image.tobytes()
    if isinstance(source, Mapping) and source["bytes"] is not None:
        return source["bytes"]
    path = source["path"] if isinstance(source, Mapping) else source
    return Path(path).read_bytes() if isinstance(path, str | os.PathLike) and Path(path).is_file() else b""


def _file(source: Any) -> Any:
    if isinstance(source, Mapping):
        source = source.get("path") if source.get("bytes") is None else source["bytes"]
    elif hasattr(source, "read"):
        with _OPEN_FILES:
            with suppress(OSError, AttributeError):  # a stream is read from where it stands
                source.seek(0)
            source = source.read()
        require(not isinstance(source, str), "the file is open as text; open it with 'rb'")
    if isinstance(source, bytes | bytearray):
        return BytesIO(source)
    require(isinstance(source, str | os.PathLike), f"a {type(source).__name__} is not an image")
    require(os.path.isfile(source), "there is no such file")  # noqa: PTH113
    return source


def _require_within_limit(image: Image.Image) -> None:
    width, height = image.size
    require(width * height <= MAX_PIXELS, f"its {width} × {height} pixels are over the limit of {MAX_PIXELS:,}")


def _as_rgb(image: Image.Image) -> Image.Image:
    _require_within_limit(image)
    image.load()  # first, because it turns a TIFF and drops its tag
    profile = image.info.get("icc_profile")
    # `ImageOps.exif_transpose` would copy the image, and fail on any broken tag as it writes them all back.
    with suppress(*UNREADABLE, LookupError, TypeError):
        image = image.transpose(_UPRIGHT[image.getexif()[ExifTags.Base.Orientation]])
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK") and (transform := _to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a broken profile, which viewers ignore too."""
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(BytesIO(profile))
        if "sRGB" not in ImageCms.getProfileDescription(source):
            # Threads share the transform, so it must not keep its last pixel.
            return ImageCms.buildTransform(
                source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
            )
    return None
