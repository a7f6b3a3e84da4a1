"""Where data comes from: the Hub, a local copy of a Hub dataset, class folders, or scikit-learn's digits."""

import os
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
import PIL.Image
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image
from datasets.exceptions import DatasetsError
from huggingface_hub.errors import HFValidationError

from hf_nullspace.data.folders import load_class_folders
from hf_nullspace.errors import UsageError, first_line
from hf_nullspace.files import is_local
from hf_nullspace.runtime.network import NETWORK_ERRORS, hub_or_cache


def public_name(name: str | os.PathLike[str]) -> str:
    """A dataset's Hub id, or its folder's own name without the path to it."""
    return Path(name).expanduser().resolve().name if is_local(name) else str(name)


def load_source(
    name: str | os.PathLike[str], revision: str | None = None, check: Callable[[Features], object] | None = None
) -> DatasetDict:
    """Load the dataset that `dataset_name` names.

    Args:
        check: Called with the features if a dataset card declares them, so that a mistake shows before the download.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return _load_folder(path)
    if name == "digits":
        return load_digits()
    if path.exists():
        raise UsageError(f"The dataset {str(name)!r} is a file. Name a folder or a Hub id.")
    if is_local(name):
        raise UsageError(f"The dataset folder {str(name)!r} does not exist.")
    with hub_or_cache():
        return _load_with_datasets(str(name), revision, check)


def load_digits() -> DatasetDict:
    """scikit-learn's 1,797 handwritten digits of 8 × 8 pixels, in a fixed split of 1,200 and 597."""
    import sklearn.datasets  # slow to import, and needed for nothing else

    digits = sklearn.datasets.load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    features = Features({"image": Image(), "label": ClassLabel(names=[str(name) for name in digits.target_names])})
    train, test = np.split(np.random.RandomState(0).permutation(len(pixels)), [1200])
    return DatasetDict(
        {
            split: Dataset.from_dict(
                {"image": [PIL.Image.fromarray(image) for image in pixels[rows]], "label": digits.target[rows]},
                features=features,
            )
            for split, rows in {"train": train, "test": test}.items()
        }
    )


def _load_folder(path: Path) -> DatasetDict:
    if (path / "dataset_dict.json").exists() or (path / "dataset_info.json").exists():
        saved = datasets.load_from_disk(path)
        return saved if isinstance(saved, DatasetDict) else DatasetDict({"train": saved})
    if any(path.glob("*.parquet")) or any(path.glob("*/*.parquet")):
        # `datasets` would otherwise tell the Hub's download counter about a load from disk.
        with patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False):
            return _load_with_datasets(str(path.absolute()))
    return load_class_folders(path)


def _load_with_datasets(
    name: str, revision: str | None = None, check: Callable[[Features], object] | None = None
) -> DatasetDict:
    try:
        builder = datasets.load_dataset_builder(name, revision=revision)
        if check and builder.info.features:
            check(builder.info.features)
        builder.download_and_prepare()
        return builder.as_dataset()
    except UsageError:
        raise
    except (*NETWORK_ERRORS, ValueError, DatasetsError, HFValidationError) as error:
        raise UsageError(
            f"Cannot load the dataset {name!r}: {first_line(error)}\n"
            "A dataset is a Hub id, a local copy of one, a folder of class folders, or `digits`."
        ) from error
