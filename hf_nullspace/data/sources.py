"""The one reader of labelled images, for `learn`, `evaluate` and `train`."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from datasets import Dataset

from hf_nullspace.data.columns import find_label_column, labelled_rows
from hf_nullspace.data.layouts import file_layout, folder_layout
from hf_nullspace.data.names import some
from hf_nullspace.data.packaged import by_builder, in_memory, load_digits
from hf_nullspace.data.reading import Layout, Part, Reading, Unlabelled
from hf_nullspace.data.split_names import find_split, splits_for
from hf_nullspace.data.walk import Tree
from hf_nullspace.errors import UsageError, require, unknown
from hf_nullspace.files import is_local

type Data = str | os.PathLike[str] | Dataset | Mapping[str, Dataset]


class Source(Mapping[str, Dataset]):
    """A dataset's splits. Each is read when it is first asked for, and `summary` says what was found in those."""

    def __init__(self, layout: Layout, reading: Reading, folder: Path | None = None) -> None:
        self.layout, self.reading, self._folder = layout, reading, folder
        self._parts: dict[str, Part] = {}
        self._found: dict[str, str] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout.splits)

    def __len__(self) -> int:
        return len(self.layout.splits)

    def __contains__(self, split: object) -> bool:
        return find_split(str(split), self.layout.splits) is not None

    def __getitem__(self, split: str) -> Dataset:
        split = find_split(split, self.layout.splits) or split
        if split not in self._parts:
            self._parts[split] = self.layout.splits[split]()
        return self._parts[split].dataset

    def find(self, split: str, setting: str) -> str:
        """The data's own name for a split."""
        if found := find_split(split, self.layout.splits):
            return found
        raise UsageError(f"{unknown(setting, split, self)} Choose one with --{setting}.")

    def labelled(self, split: str, label_column: str | None) -> Dataset:
        """The rows of a split that have a label."""
        whole, where = self[split], f"The split {split!r}" if self.layout.has_splits else "The dataset"
        require(len(whole), f"{where} has no rows.")
        if len(whole.features) == 1:
            raise Unlabelled(f"{where} has no column of labels; its one column is {whole.column_names[0]}.")
        column = find_label_column(whole.features, label_column)
        rows = labelled_rows(whole, column, self.reading.no_label)
        if not len(rows):
            raise Unlabelled(f"{where} has only rows with no label in the column {column!r}.")
        part, classes = self._parts[split], len(rows.with_format("arrow", columns=[column])[:][column].unique())
        layout = part.layout + (f", by its column {column!r}" if part.layout == "a dataset" else "")
        gaps = [f"Rows with no label, left out: {len(whole) - len(rows):,}."] if len(rows) < len(whole) else []
        counts = f"{len(rows):,} image{'s' * (len(rows) > 1)} of {classes:,} class{'es' * (classes > 1)}"
        place = f" in the split {split}" if self.layout.has_splits else ""
        self._found[split] = " ".join([f"Read {counts}{place}, from {layout}.", *gaps, *part.notes])
        return rows

    def test_split(self, label_column: str | None, besides: str | None = None) -> str | None:
        """The first of the usual test splits that has labels. None if there are no such splits.

        Raises:
            Unlabelled: There are, and none has labels.
        """
        faults = []
        for split in splits_for([name for name in self if name != besides], "test", "validation"):
            try:
                self.labelled(split, label_column)
            except Unlabelled as error:
                faults.append(f"The split {split!r} cannot be tested on. {error}")
                self._found[split] = f"The split {split} has no labels."
            else:
                return split
        if faults:
            raise Unlabelled("\n".join(faults))
        return None

    def summary(self) -> list[str]:
        """Sentences on the layout, the splits, the classes, the images and the files that were skipped."""
        lines = list(self._found.values())
        if self.layout.wrappers:
            lines.append(f"The data lies under {'/'.join(self.layout.wrappers)}/, which is taken for a wrapper.")
        if unread := [name for name in self if name not in self._found]:
            lines.append(f"Splits that were not read: {some(unread, 10)}.")
        skipped = {*self.layout.skipped, *(path for part in self._parts.values() for path in part.skipped)}
        if skipped:
            # An archive, or a class that is hidden, matters more than one more note or box file.
            names = sorted(skipped, key=lambda path: (path.endswith((".txt", ".xml", ".json", ".md")), path))
            shown = some([name.removeprefix(f"{self._folder}/") for name in names])
            lines.append(f"Skipped {len(names):,} file{'s' * (len(names) > 1)}: {shown}.")
        return lines


def public_name(name: str | os.PathLike[str]) -> str:
    """A dataset's Hub id, or its folder's own name without the path to it."""
    return Path(name).expanduser().resolve().name if is_local(name) else str(name)


def load_source(data: Data, revision: str | None = None, reading: Reading | None = None) -> Source:
    """Find the layout of a folder, a table, a Hub id, `digits` or a dataset in memory. No split is read yet."""
    reading = reading or Reading()
    if not isinstance(data, str | os.PathLike):
        return Source(in_memory(data), reading)
    path = Path(data).expanduser()
    if path.is_dir():
        return Source(folder_layout(Tree(), path.resolve(), reading), reading, path.resolve())
    if data == "digits":
        return Source(in_memory(load_digits()), reading)
    if path.exists():
        return Source(file_layout(path.parent.resolve() / path.name, reading), reading)
    require(not is_local(data), f"The dataset folder {str(data)!r} does not exist.")
    return Source(by_builder(str(data), revision), reading)
