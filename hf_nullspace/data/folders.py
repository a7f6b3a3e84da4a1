"""A folder of class folders as a dataset.

The `imagefolder` loader of `datasets` guesses splits from words in file names, and so drops or mislabels a class
named `test tube` or a file named `val_1.jpg`. This module walks the folder itself.
"""

import re
from pathlib import Path

from datasets import ClassLabel, Dataset, DatasetDict, Features, Image

from hf_nullspace.data.names import require_few_enough
from hf_nullspace.data.walk import images_under, listing
from hf_nullspace.errors import require

TEST_SPLITS = ("test", "testing", "validation", "valid", "val", "dev", "eval")
"""The usual names of a split to test on, in order of preference."""
_TRAIN_SPLITS = ("train", "training")


def load_class_folders(root: Path) -> DatasetDict:
    """Read `root/CLASS/...` or `root/SPLIT/CLASS/...`, with images at any depth below their class folder."""
    splits = {split: _files_by_class(folder) for split, folder in _split_folders(root).items()}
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


def _split_folders(root: Path) -> dict[str, Path]:
    """`train` may be a class, like `bus`. It is a split if it holds only folders, and no class stands beside it."""
    names = listing(root).folders
    trains = [name for name in names if name.lower() in _TRAIN_SPLITS and not listing(root / name).images]
    tests = [name for name in names if name.lower() in TEST_SPLITS]
    others = [name for name in names if name not in trains[:1] + tests]
    if not trains or (others and not tests):
        return {"train": root}
    require(
        not others,
        f"{root} has the splits {', '.join(trains[:1] + tests)}, and beside them {', '.join(others)}. "
        f"Name {root / trains[0]} itself, or move the others away.",
    )
    return {"train": root / trains[0]} | {name.lower(): root / name for name in tests}


def _files_by_class(root: Path) -> dict[str, list[str]]:
    loose, folders = listing(root)
    require(folders, f"{root} has no class folders. Put each class's images in a folder named after it.")
    require(not loose, f"{root} has {len(loose)} images outside any class folder, such as {', '.join(loose[:3])}.")
    require_few_enough(len(folders))
    files = {name: list(images_under(str(root.absolute() / name))) for name in folders}
    # Python stands in for undecodable bytes with surrogates, which no table or JSON file can hold.
    foreign = next((path for paths in files.values() for path in paths if re.search("[\ud800-\udfff]", path)), None)
    require(not foreign, f"The name {foreign!a} is not UTF-8. Rename it, and any like it.")
    empty = [name for name, paths in files.items() if not paths]
    require(not empty, f"These class folders of {root} hold no image: {', '.join(empty)}.")
    return files
