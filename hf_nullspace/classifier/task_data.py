"""Whatever `learn` or `evaluate` is given, as images with labels."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from hf_nullspace.data.columns import find_image_column, find_label_column, image_sources, read_labels
from hf_nullspace.data.identity import Rows, short_digest
from hf_nullspace.data.images import ImageSource, image_content
from hf_nullspace.data.names import class_key
from hf_nullspace.data.reading import Reading, Unlabelled
from hf_nullspace.data.sources import Data, Source, load_source, public_name
from hf_nullspace.data.split_names import splits_for
from hf_nullspace.errors import UsageError, require

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class TaskData:
    name: str
    images: Sequence[ImageSource]
    ids: np.ndarray
    """Each image's index into `classes`."""
    classes: list[str]
    """The classes that have images, in the order of their ids."""
    found: Sequence[str] = ()
    """What the reader says of the layout, for the report. It names the user's files, so no model may keep it."""
    held_out: bool = True
    """False for training images, whose accuracy is no result."""

    @property
    def labels(self) -> Tensor:
        """`ids` for training. Reading and testing need no torch, so that an ONNX export can be evaluated."""
        import torch

        return torch.from_numpy(self.ids)

    @classmethod
    def read(cls, data: Data | TaskData, reading: Reading, test: bool = False) -> TaskData:
        """Of several splits, take `train`, or with `test` the test split if there is one."""
        if isinstance(data, TaskData):
            return data
        source = load_source(data, reading=reading)
        split = _choose_split(source, test)
        rows = source.labelled(split, reading.label_column)
        images = image_sources(rows, find_image_column(rows.features, reading.image_column))
        names, ids = read_labels({split: rows}, find_label_column(rows.features, reading.label_column))
        present, labels = np.unique(ids[split], return_inverse=True)
        name = public_name(data) if isinstance(data, str | os.PathLike) else "a dataset"
        held_out = not (source.layout.has_splits and splits_for(source, "train").count(split))
        return cls(name, images, labels, [names[i] for i in present], source.summary(), held_out)

    @cached_property
    def digests(self) -> np.ndarray:
        """A number for each image, from its file's content."""
        return np.array([short_digest(image_content(source)) for source in self.images], np.int64)

    def only(self, rows: np.ndarray) -> TaskData:
        """These images, in order, and the classes that they have."""
        if len(rows) == len(self.ids):
            return self
        present, ids = np.unique(self.ids[rows], return_inverse=True)
        return replace(
            self, images=Rows(self.images, rows.tolist()), ids=ids, classes=[self.classes[i] for i in present]
        )

    def read_evaluation_data(self, data: Data, reading: Reading, learned: np.ndarray) -> TaskData:
        """Test images for this task: without its own or those with the digests `learned`, unless that leaves none."""
        test = self.read(data, replace(reading, split=None), test=True)
        rows, found = np.flatnonzero(~np.isin(test.digests, np.concatenate([self.digests, learned]))), list(test.found)
        if 0 < len(rows) < len(test.ids):
            found.append(f"Images that are also in the training data, left out: {len(test.ids) - len(rows):,}.")
            test = test.only(rows)
        if not (held_out := test.held_out and len(rows) > 0):
            found.append("These are training images, so their accuracy is not recorded as a result.")
        return replace(test, found=[f"Evaluation data: {line}" for line in found], held_out=held_out)

    def digest(self, settings: Mapping[str, Any]) -> str:
        """The same for the same images, classes and settings, wherever the files lie."""
        hashed = hashlib.sha256(json.dumps([self.classes, self.ids.tolist(), settings], sort_keys=True).encode())
        hashed.update(self.digests.tobytes())
        return hashed.hexdigest()

    def names_in(self, classes: Sequence[str]) -> list[str]:
        """Its classes, spelt as in `classes` where they are among them."""
        known = {class_key(name): name for name in classes}
        return [known.get(class_key(name), name) for name in self.classes]


def _choose_split(source: Source, test: bool) -> str:
    if source.reading.split:
        return source.find(source.reading.split, "split")
    try:
        found = source.test_split(source.reading.label_column) if test else None
    except Unlabelled as error:
        raise UsageError(
            f"{error}\nTo test on another split, name its folder, or pass it as `evaluate --split`."
        ) from error
    require(
        found or "train" in source, f"The dataset has no 'train' split, only {list(source)}. Choose one with --split."
    )
    return found or source.find("train", "split")
