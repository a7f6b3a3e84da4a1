"""Finding the image files under a folder."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image

from hf_nullspace.data.images import COMMON_FORMATS, UNREADABLE
from hf_nullspace.errors import UsageError, require

MAX_DEPTH = 64
# Formats that Pillow cannot read are listed too, so that they end in an error and not in silence.
_IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png apng webp avif tif tiff bmp gif jp2 pbm pgm ppm pnm tga "  # noqa: SIM905
    "heic heif hif jxl svg psd eps exr hdr dcm pcx qoi dng cr2 cr3 nef arw raf orf rw2 pef srw".split()
)


class Listing(NamedTuple):
    """Names, sorted and without clutter."""

    images: list[str]
    folders: list[str]


def listing(folder: str | os.PathLike[str]) -> Listing:
    images, folders = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if _is_clutter(entry.name):
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                elif _is_image(entry):
                    images.append(entry.name)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return Listing(sorted(images), sorted(folders))


def images_under(folder: str) -> Iterator[str]:
    """Image paths at any depth, in sorted order. A folder that several links lead to counts once."""
    seen: set[str] = set()

    def walk(path: str, ancestors: tuple[str, ...]) -> Iterator[str]:
        real = os.path.realpath(path)
        require(real not in ancestors, f"{path} is a link to a folder that contains it.")
        require(len(ancestors) <= MAX_DEPTH, f"{folder} has folders more than {MAX_DEPTH} deep.")
        if real not in seen:
            seen.add(real)
            images, folders = ((os.path.join(path, name) for name in names) for names in listing(path))  # noqa: PTH118 (pathlib would intern every name)
            yield from images
            for child in folders:
                yield from walk(child, (*ancestors, real))

    return walk(folder, ())


def _is_image(entry: os.DirEntry[str]) -> bool:
    """By its suffix or else by its first bytes, since a download may have any name."""
    if entry.name[entry.name.rfind(".") :].lower() in _IMAGE_SUFFIXES:
        return True
    entry.stat()  # it fails for a link to nothing, which may have been a folder of images
    if not entry.is_file():
        return False
    try:
        Image.open(entry.path, formats=COMMON_FORMATS).close()
    except UNREADABLE:
        return False
    return True


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found")
