"""Pixels of any number type and order of axes, as 8-bit images."""

import sys
from typing import Any

import numpy as np
from PIL import Image

from hf_nullspace.errors import require

_CHANNELS = (1, 3, 4)
# Sensors write 10 or 12 bits into 16, so up to here the brightest pixels are white.
_SENSOR_TOP = 4095
# From here on, an image is taken to use all 16 bits.
_FULL_RANGE_FROM = 20_000


def is_array(value: object) -> bool:
    """Of numpy or of torch. Nobody holds a tensor before torch is imported, and an ONNX export runs without it."""
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def is_batch(pixels: Any) -> bool:
    """Whether the first axis counts images. It does in an array of paths, too."""
    if pixels.ndim == 3:
        return pixels.shape[0] not in _CHANNELS and pixels.shape[2] not in _CHANNELS
    return pixels.ndim == 4 or (isinstance(pixels, np.ndarray) and pixels.ndim == 1 and pixels.dtype.kind in "OU")


def array_image(pixels: Any) -> Image.Image:
    """From grey, RGB or RGBA values with the channels first or last. Floats run from 0 to 1, or to 255."""
    if not isinstance(pixels, np.ndarray):
        pixels = (pixels.float() if pixels.is_floating_point() else pixels).numpy(force=True)
    shape = pixels.shape
    if pixels.ndim == 4 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS:
        pixels = np.moveaxis(pixels, 0, 2)
    is_image = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)
    require(is_image and pixels.size and pixels.dtype.kind in "buif", f"{pixels.dtype} of shape {shape} is no image")
    if pixels.dtype != np.uint8:
        pixels = pixels.astype(np.float32) if pixels.dtype.kind in "bf" else pixels
        # Resampling overshoots a little. Normalising goes further, and only its mean and spread would undo it.
        low, high = np.nanmin(pixels), np.nanmax(pixels)
        white = 255 if high > 3 or pixels.dtype.kind != "f" else 1
        require(low >= -white / 4, f"its values run from {low:.3g} to {high:.3g}; pass the pixels before normalising")
        pixels = eight_bits(pixels, white)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def eight_bits(levels: np.ndarray, least_white: int | None = None) -> np.ndarray:
    """Scale levels whose range no header gives. White follows a percentile, and smoothly, so no pixel decides it."""
    levels = np.nan_to_num(levels)
    bright = float(np.percentile(levels, 99.9, method="lower"))
    least = least_white or (1 if levels.dtype.kind == "f" else 255)
    white = max(bright, float(np.interp(bright, [least, _SENSOR_TOP, _FULL_RANGE_FROM], [least, _SENSOR_TOP, 65535])))
    return (levels * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
