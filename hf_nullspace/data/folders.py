"""A folder of class folders as a dataset.

The `imagefolder` loader of `datasets` guesses splits from words in file names, and so drops or mislabels a class
named `test tube` or a file named `val_1.jpg`. This module walks the folder itself.
"""

import os
from pathlib import Path

from datasets import ClassLabel, Dataset, DatasetDict, Features, Image

from hf_nullspace.errors import require

# Formats that Pillow cannot read are listed too, so that they end in an error and not in silence.
_IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png apng webp avif tif tiff bmp gif jp2 pbm pgm ppm pnm tga "  # noqa: SIM905
    "heic heif jxl dng cr2 cr3 nef arw".split()
)
_SPLITS = {"train", "test", "validation", "valid", "val"}


def load_class_folders(root: Path) -> DatasetDict:
    """Read `root/CLASS/...` or `root/SPLIT/CLASS/...`, with images at any depth below their class folder."""
    folders = _subfolders(root)
    names = {folder.name for folder in folders}
    has_splits = "train" in names and names <= _SPLITS and all(_subfolders(folder) for folder in folders)
    splits = {folder.name: _files_by_class(folder) for folder in (folders if has_splits else [root])}
    if not has_splits:
        splits = {"train": splits[root.name]}

    classes = sorted({name for files in splits.values() for name in files})
    ids = {name: index for index, name in enumerate(classes)}
    features = Features({"image": Image(), "label": ClassLabel(names=classes)})
    return DatasetDict(
        {
            split: Dataset.from_dict(
                {
                    "image": [str(path) for paths in files.values() for path in paths],
                    "label": [ids[name] for name, paths in files.items() for _ in paths],
                },
                features=features,
            )
            for split, files in splits.items()
        }
    )


def _files_by_class(root: Path) -> dict[str, list[Path]]:
    files = {folder.name: _images_under(folder) for folder in _subfolders(root)}
    require(files, f"{root} has no class folders. Put each class's images in a folder named after it.")
    loose = sorted(path.name for path in root.iterdir() if _is_image(path))
    require(not loose, f"{root} has {len(loose)} images outside any class folder, such as {', '.join(loose[:3])}.")
    empty = [name for name, paths in files.items() if not paths]
    require(not empty, f"These class folders of {root} hold no image: {', '.join(empty)}.")
    return files


def _images_under(folder: Path, ancestors: tuple[Path, ...] = ()) -> list[Path]:
    real = folder.resolve()
    require(real not in ancestors, f"{folder} is a link to a folder that contains it.")
    images = sorted(path.absolute() for path in folder.iterdir() if _is_image(path))
    return images + [path for child in _subfolders(folder) for path in _images_under(child, (*ancestors, real))]


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and not _is_clutter(entry.name))


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _IMAGE_SUFFIXES and not _is_clutter(path.name) and not path.is_dir()


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")
