"""Finding the image files under a folder."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from hf_nullspace.data.images import COMMON_FORMATS, UNREADABLE, ImageSource
from hf_nullspace.data.names import some
from hf_nullspace.errors import UsageError, require

MAX_DEPTH = 64
# Formats that Pillow cannot read are listed too, so that they end in an error and not in silence.
_IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png apng webp avif tif tiff bmp gif jp2 j2k j2c jpc jpf jpx pbm pgm ppm pnm tga "  # noqa: SIM905
    "heic heif hif jxl svg psd eps exr hdr dcm pcx qoi dng cr2 cr3 nef arw raf orf rw2 pef srw".split()
)
_CLUTTER = frozenset(
    "__MACOSX .DS_Store Thumbs.db desktop.ini @eaDir $RECYCLE.BIN lost+found "  # noqa: SIM905
    "__pycache__ .ipynb_checkpoints .git .gitattributes .gitignore .gitkeep .cache".split()
)


class Listing(NamedTuple):
    """Names, sorted and without clutter."""

    images: list[str]
    folders: list[str]
    others: list[str]
    """Other files, and what is hidden."""


def listing(folder: str | os.PathLike[str]) -> Listing:
    found = Listing([], [], [])
    images, folders, others = found
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if _is_clutter(entry.name):
                    continue
                if re.match(r"\.\D", entry.name):  # `.22 LR` is a name, and not a hidden one
                    others.append(entry.name)
                elif entry.is_dir():
                    folders.append(entry.name)
                else:
                    (images if _is_image(entry) else others).append(entry.name)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return Listing(sorted(images), sorted(folders), sorted(others))


def images_under(folder: str) -> Iterator[str]:
    """Image paths at any depth, in sorted order."""
    return (path for parent, found in _walk(folder, listing) for path in _joined(parent, found.images))


def images_among(sources: Iterable[ImageSource]) -> Iterator[ImageSource]:
    """These images, where a folder stands for all that are under it."""
    for source in sources:
        is_folder = isinstance(source, str | os.PathLike) and Path(source).is_dir()
        yield from images_under(str(source)) if is_folder else [source]


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _IMAGE_SUFFIXES


class Tree:
    """The folders of one dataset, each listed once however often the rules look at it."""

    def __init__(self) -> None:
        self._listing = cache(listing)

    def listing(self, folder: Path) -> Listing:
        return self._listing(str(folder))

    def images(self, folder: Path) -> Iterator[str]:
        return (path for parent, found in _walk(str(folder), self._listing) for path in _joined(parent, found.images))

    def files(self, folder: Path) -> Iterator[str]:
        for parent, found in _walk(str(folder), self._listing):
            yield from _joined(parent, found.others + found.images)

    def filled(self, folder: Path) -> list[str]:
        """The subfolders that have an image at any depth."""
        return [name for name in self.listing(folder).folders if any(self.images(folder / name))]

    def outside(self, folder: Path, kept: list[str]) -> list[str]:
        """The files under a folder, but for those in the subfolders `kept`."""
        images, folders, others = self.listing(folder)
        rest = (path for name in sorted(set(folders) - set(kept)) for path in self.files(folder / name))
        return [*_joined(str(folder), others + images), *rest]

    def describe(self, folder: Path) -> str:
        """What a folder holds, for a message."""
        images, folders, others = self.listing(folder)
        kinds = {"folders": folders, "images": images, "other files": others}
        return "; ".join(f"the {kind} {some(names)}" for kind, names in kinds.items() if names) or "nothing"


def _walk(folder: str, list_folder: Callable[[str], Listing]) -> Iterator[tuple[str, Listing]]:
    """A folder that several links lead to counts once."""
    seen: set[str] = set()

    def walk(path: str, ancestors: tuple[str, ...]) -> Iterator[tuple[str, Listing]]:
        real = os.path.realpath(path)
        require(real not in ancestors, f"{path} is a link to a folder that contains it.")
        require(len(ancestors) <= MAX_DEPTH, f"{folder} has folders more than {MAX_DEPTH} deep.")
        if real not in seen:
            seen.add(real)
            yield path, (found := list_folder(path))
            for child in _joined(path, found.folders):
                yield from walk(child, (*ancestors, real))

    return walk(folder, ())


def _joined(folder: str, names: list[str]) -> Iterator[str]:
    return (os.path.join(folder, name) for name in names)  # noqa: PTH118 (pathlib would intern every name)


def _is_image(entry: os.DirEntry[str]) -> bool:
    """By its suffix or else by its first bytes, since a download may have any name."""
    if has_image_suffix(entry.name):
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
    return name.startswith("._") or name in _CLUTTER
