"""Data that `datasets` reads: the Hub, a local copy of a Hub dataset, a `save_to_disk` folder, and the digits."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import pyarrow.parquet
from datasets import ClassLabel, Dataset, DatasetBuilder, DatasetDict, Features, Image
from datasets.data_files import DataFilesDict
from datasets.exceptions import DatasetsError
from huggingface_hub.errors import HFValidationError

from hf_nullspace.data.reading import Layout, Part
from hf_nullspace.data.walk import Tree
from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.runtime.network import NETWORK_ERRORS, hub_or_cache

_LAYOUT = "a dataset"


def in_memory(data: Dataset | Mapping[str, Dataset]) -> Layout:
    splits = data if isinstance(data, Mapping) else {"train": data}
    for split in splits.values():
        require(isinstance(split, Dataset), f"Expected a folder or a datasets.Dataset, not {type(split).__name__}.")
    readers = {str(name): partial(Part, split, _LAYOUT) for name, split in splits.items()}
    return Layout({**readers}, has_splits=isinstance(data, Mapping))


def packaged_file(path: Path) -> Layout | None:
    return in_memory(Dataset.from_parquet(str(path))) if _embeds_images(path) else None


def packaged_folder(tree: Tree, folder: Path) -> Layout | None:
    _, folders, others = tree.listing(folder)
    if "dataset_dict.json" in others or {"dataset_info.json", "state.json"} <= set(others):
        return in_memory(datasets.load_from_disk(folder))
    paths = [
        parent / name for parent in (folder, *map(folder.joinpath, folders)) for name in tree.listing(parent).others
    ]
    shards = [path for path in paths if _embeds_images(path)]
    # A stray Parquet file does not outweigh folders of images.
    if any(re.search(r"-\d{5}-of-\d{5}", path.name) for path in shards) or (shards and len(tree.filled(folder)) < 2):
        return by_builder(str(folder))
    return None


def by_builder(name: str, revision: str | None = None) -> Layout:
    """A Hub id or a local copy of one. Only the splits that are asked for are downloaded and prepared."""
    with _loading(name):
        try:
            builder = datasets.load_dataset_builder(name, revision=revision)
        except NETWORK_ERRORS:
            if cached := _cached_splits(name, revision):
                return cached
            raise
        if not builder.config.data_files:  # offline, from what `load_dataset` has cached
            return in_memory(_prepared(builder))
    readers = {str(split): partial(_read_split, name, revision, str(split)) for split in builder.config.data_files}
    return Layout({**readers}, features=builder.info.features)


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


def _read_split(name: str, revision: str | None, split: str) -> Part:
    with _loading(name):
        builder = datasets.load_dataset_builder(name, revision=revision, cache_dir=str(_split_caches() / split))
        if files := builder.config.data_files:
            builder.config.data_files = DataFilesDict({key: files[key] for key in files if str(key) == split})
        return Part(_prepared(builder)[split], _LAYOUT)


def _split_caches() -> Path:
    """Each split has a cache of its own. In the usual one, `load_dataset` would take it for the whole dataset."""
    return Path(datasets.config.HF_DATASETS_CACHE) / "hf_nullspace_splits"


def _cached_splits(name: str, revision: str | None) -> Layout | None:
    layout = Layout({})
    for folder in sorted(_split_caches().glob("*")):
        with suppress(*NETWORK_ERRORS):
            datasets.load_dataset_builder(name, revision=revision, cache_dir=str(folder))
            layout.splits[folder.name] = partial(_read_split, name, revision, folder.name)
    return layout if layout.splits else None


def _prepared(builder: DatasetBuilder) -> DatasetDict:
    builder.download_and_prepare(verification_mode="no_checks")  # the check is that all splits are there
    return builder.as_dataset()


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        with nullcontext() if Path(name).is_dir() else hub_or_cache():
            yield
    except (*NETWORK_ERRORS, ValueError, DatasetsError, HFValidationError) as error:
        raise UsageError(
            f"Cannot load the dataset {name!r}: {first_line(error)}\n"
            "A dataset is a Hub id, a local copy of one, a folder of labelled images, a table of them, or `digits`."
        ) from error


def _embeds_images(path: Path) -> bool:
    if path.suffix.lower() != ".parquet":
        return False
    try:
        schema = pyarrow.parquet.read_schema(path)
    except OSError, ValueError:
        return bool(re.search(r"-\d{5}-of-\d{5}", path.name))  # a broken shard is for the loader to name
    return any("bytes" in getattr(column.type, "names", ()) for column in schema)
