"""Whatever `learn` is given, as images with the labels of one task."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from hf_nullspace.data.columns import find_image_column, find_label_column, image_sources, read_labels
from hf_nullspace.data.images import ImageSource
from hf_nullspace.data.sources import load_source
from hf_nullspace.errors import require

Data: TypeAlias = str | os.PathLike[str] | Dataset | Mapping[str, Dataset]


@dataclass(frozen=True)
class TaskData:
    images: Sequence[ImageSource]
    labels: Tensor
    """Each image's index into `classes`."""
    classes: list[str]
    """The classes that have images, in the order of their ids."""

    @classmethod
    def read(cls, data: Data, image_column: str | None, label_column: str | None) -> "TaskData":
        if isinstance(data, str | os.PathLike):
            data = load_source(data)
        if isinstance(data, Mapping):
            require("train" in data, f"The dataset has no 'train' split, only {list(data)}. Pass one split of it.")
            data = data["train"]
        require(isinstance(data, Dataset), f"learn takes a folder or a datasets.Dataset, not {type(data).__name__}.")
        require(len(data), "The dataset has no rows.")
        images = image_sources(data, find_image_column(data.features, image_column))
        names, ids = read_labels({"train": data}, find_label_column(data.features, label_column))
        present, labels = np.unique(ids["train"], return_inverse=True)
        return cls(images, torch.from_numpy(labels), [names[class_id] for class_id in present])
