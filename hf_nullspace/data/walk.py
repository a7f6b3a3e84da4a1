"""Finding the image files under a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from hf_nullspace.errors import require

# Formats that Pillow cannot read are listed too, so that they end in an error and not in silence.
_IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png apng webp avif tif tiff bmp gif jp2 pbm pgm ppm pnm tga "  # noqa: SIM905
    "heic heif jxl dng cr2 cr3 nef arw".split()
)


def images_under(folder: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Image paths at any depth, in sorted order. Only one folder's names at each depth are held at a time."""
    real = os.path.realpath(folder)
    require(real not in ancestors, f"{folder} is a link to a folder that contains it.")
    with os.scandir(folder) as entries:
        names = sorted(entry.name for entry in entries if is_image(entry.name) and not entry.is_dir())
    for name in names:
        yield os.path.join(folder, name)  # noqa: PTH118 (pathlib would intern every name)
    for child in subfolders(Path(folder)):
        yield from images_under(str(child), (*ancestors, real))


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and not _is_clutter(entry.name))


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _IMAGE_SUFFIXES and not _is_clutter(name)


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")
