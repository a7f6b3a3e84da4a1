"""A folder of class folders as a dataset.

The `imagefolder` loader of `datasets` guesses splits from words in file names, and so drops or mislabels a class
named `test tube` or a file named `val_1.jpg`. This module walks the folder itself.
"""

from pathlib import Path

from datasets import ClassLabel, Dataset, DatasetDict, Features, Image

from hf_nullspace.data.walk import images_under, is_image, subfolders
from hf_nullspace.errors import require

TEST_SPLITS = ("test", "validation", "valid", "val")
"""The usual names of a split to test on, in order of preference."""


def load_class_folders(root: Path) -> DatasetDict:
    """Read `root/CLASS/...` or `root/SPLIT/CLASS/...`, with images at any depth below their class folder."""
    folders = subfolders(root)
    names = {folder.name for folder in folders}
    has_splits = "train" in names and names <= {"train", *TEST_SPLITS} and all(subfolders(folder) for folder in folders)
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
                    "image": [path for paths in files.values() for path in paths],
                    "label": [ids[name] for name, paths in files.items() for _ in paths],
                },
                features=features,
            )
            for split, files in splits.items()
        }
    )


def _files_by_class(root: Path) -> dict[str, list[str]]:
    files = {folder.name: list(images_under(str(folder.absolute()))) for folder in subfolders(root)}
    require(files, f"{root} has no class folders. Put each class's images in a folder named after it.")
    loose = sorted(path.name for path in root.iterdir() if is_image(path.name) and not path.is_dir())
    require(not loose, f"{root} has {len(loose)} images outside any class folder, such as {', '.join(loose[:3])}.")
    empty = [name for name, paths in files.items() if not paths]
    require(not empty, f"These class folders of {root} hold no image: {', '.join(empty)}.")
    return files
