"""Whatever `learn` or `evaluate` is given, as images with labels."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from hf_nullspace.data.columns import find_image_column, find_label_column, image_sources, read_labels
from hf_nullspace.data.feature_cache import image_content
from hf_nullspace.data.folders import TEST_SPLITS
from hf_nullspace.data.images import ImageSource
from hf_nullspace.data.names import class_key
from hf_nullspace.data.sources import load_source, public_name
from hf_nullspace.errors import require

Data: TypeAlias = str | os.PathLike[str] | Dataset | Mapping[str, Dataset]


@dataclass(frozen=True)
class TaskData:
    name: str
    images: Sequence[ImageSource]
    labels: Tensor
    """Each image's index into `classes`."""
    classes: list[str]
    """The classes that have images, in the order of their ids."""

    @classmethod
    def read(
        cls, data: "Data | TaskData", image_column: str | None, label_column: str | None, test: bool = False
    ) -> "TaskData":
        """Of several splits, take `train`, or with `test` the test split if there is one."""
        if isinstance(data, TaskData):
            return data
        name = "a dataset"
        if isinstance(data, str | os.PathLike):
            name, data = public_name(data), load_source(data)
        if isinstance(data, Mapping):
            usable = [split for split in (*(TEST_SPLITS if test else ()), "train") if split in data]
            require(usable, f"The dataset has no 'train' split, only {list(data)}. Pass one split of it.")
            data = data[usable[0]]
        require(isinstance(data, Dataset), f"Expected a folder or a datasets.Dataset, not {type(data).__name__}.")
        require(len(data), "The dataset has no rows.")
        images = image_sources(data, find_image_column(data.features, image_column))
        names, ids = read_labels({"train": data}, find_label_column(data.features, label_column))
        present, labels = np.unique(ids["train"], return_inverse=True)
        return cls(name, images, torch.from_numpy(labels), [names[class_id] for class_id in present])

    def digest(self, settings: Mapping[str, Any]) -> str:
        """The same for the same images, classes and settings, wherever the files lie."""
        hashed = hashlib.sha256(json.dumps([self.classes, self.labels.tolist(), settings], sort_keys=True).encode())
        for source in self.images:
            hashed.update(image_content(source))
        return hashed.hexdigest()

    def names_in(self, classes: Sequence[str]) -> list[str]:
        """Its classes, spelt as in `classes` where they are among them."""
        known = {class_key(name): name for name in classes}
        return [known.get(class_key(name), name) for name in self.classes]
