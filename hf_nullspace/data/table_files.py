"""A table of file names, as people and spreadsheets save it: its cells, its header and the files that it names."""

import csv
import json
import os
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from hf_nullspace.data.columns import label_like
from hf_nullspace.data.split_names import split_role, split_roles
from hf_nullspace.data.walk import Tree, has_image_suffix
from hf_nullspace.errors import UsageError, first_line, require, unknown

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".parquet")
_HEAD_ROWS, _HEAD_CHARACTERS = 200, 2**20


class ImageFiles:
    """Finds the image that a cell names: by its path, by the end of its path, or by that without the suffix."""

    def __init__(self, tree: Tree, root: Path, is_dataset: bool = True) -> None:
        """`is_dataset` is false for the folder in which a table happens to lie, which may hold anything."""
        self.tree, self.root, self.is_dataset = tree, root, is_dataset

    def unused(self, used: set[str]) -> list[str]:
        return [path for path in self.tree.files(self.root) if path not in used] if self.is_dataset else []

    def find(self, cell: str, folder: Path, role: str | None = None) -> list[str]:
        """All that fit a cell of a table in `folder`. Of several, those in a split of this role."""
        cell = cell.replace("\\", "/")
        if found := _existing(cell, folder) or _existing(cell, self.root):
            return found
        (whole, tails), parts = self._index, [part for part in _key(cell).split("/") if part not in ("", ".", "..")]
        # A path from another machine ends in the whole of the path here.
        longer = (whole.get("/".join(parts[start:])) for start in range(1, len(parts)))
        found = tails.get("/".join(parts)) or next(filter(None, longer), [])
        if len(found) > 1:
            found = [path for path in found if path.startswith(f"{folder}/")] or found
            found = [path for path in found if role and self.split_of(path)[1] == role] or found
        return found or _existing(cell, folder.parent)

    def split_of(self, path: str) -> tuple[str, str | None]:
        """The name and role of the split folder in which a file lies."""
        top = path.removeprefix(f"{self.root}{os.sep}").replace(os.sep, "/").partition("/")[0]
        return top, self.roles.get(top)

    @cached_property
    def roles(self) -> dict[str, str]:
        """The root's split folders. A `train` with no other split is none: it may be a class."""
        roles = split_roles(self.tree.listing(self.root).folders)
        return roles if len(roles) > 1 else {}

    @cached_property
    def _index(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        whole, tails = defaultdict(list), defaultdict(list)
        for path in self.tree.images(self.root):
            parts = _key(path.removeprefix(f"{self.root}{os.sep}").replace(os.sep, "/")).split("/")
            whole["/".join(parts)].append(path)
            for tail in ("/".join(parts[start:]) for start in range(len(parts))):
                for key in {tail, os.path.splitext(tail)[0]}:  # noqa: PTH122
                    tails[key].append(path)
        return whole, tails


@dataclass
class Table:
    path: Path
    cells: pd.DataFrame
    """Text, by line number. The columns of a table with no header are 1, 2 and so on."""
    file_column: str
    has_header: bool = True

    def column(self, name: str) -> str | None:
        return next((column for column in self.cells if _key(column) == _key(name)), None)


def read_table(path: Path, files: ImageFiles, image_column: str | None) -> Table | None:
    """None if no column names images."""
    try:
        if path.suffix.lower() in (".csv", ".tsv", ".txt"):
            table = _read_text(path, files)
        else:
            table = _read_records(path, files)
    except UnicodeDecodeError as error:
        raise UsageError(f"The table {path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except UsageError:
        raise
    except (ValueError, csv.Error) as error:
        raise UsageError(f"Cannot read the table {path}: {first_line(error)}") from error
    if table is None:
        return None
    if image_column and (chosen := table.column(image_column)):
        table.file_column = chosen
    elif image_column not in (None, "image"):
        raise unknown("image_column", str(image_column), table.cells)
    else:
        best = _file_columns(table.cells.head(_HEAD_ROWS).to_numpy().tolist(), path, files)
        names = [table.cells.columns[index] for index in best] or [table.file_column]
        usual = [name for name in names if _key(name) in ("file_name", "filename", "image")]
        rows = table.cells[names].head(_HEAD_ROWS).to_numpy()
        agree = all(set.intersection(*({*files.find(cell, path.parent)} for cell in row)) for row in rows if all(row))
        require(
            len(names) == 1 or len(usual) == 1 or agree,
            f"Several columns of {path} name images: set --image_column to one of {names}.",
        )
        table.file_column = max(names, key=lambda name: (agree and table.cells[name].nunique(), name in usual))
    return table


def _read_text(path: Path, files: ImageFiles) -> Table | None:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))  # by the byte-order mark, and otherwise UTF-8
    with path.open(encoding=encoding, errors="replace") as file:
        lines = file.read(_HEAD_CHARACTERS).split("\n")[:_HEAD_ROWS]
    for separator in [*sorted(",;\t|", key=lambda sign: -sum(sign in line for line in lines)), " "]:
        head = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]
        if places := _file_columns(head, path, files):
            break
    else:
        return None
    place, width = places[0], max(map(len, head))
    options = {"dtype": str, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    cells = pd.read_csv(path, sep=separator, names=range(width), encoding=encoding, **options)
    cells = _tidy(cells)

    # A header such as `image` may be the name of a file without its suffix.
    starts = (line for line, cell in cells[place].items() if has_image_suffix(cell))
    first = next(chain(starts, (line for line, cell in cells[place].items() if files.find(cell, path.parent))))
    above = cells.loc[: first - 1]
    # A title or a note fills fewer cells than the header does. Of equals, the header is the last.
    filled = (above != "").sum(axis=1)[::-1]
    wide = filled[filled >= min(2, (cells.loc[first] != "").sum())]
    named = [line for line in wide.index if label_like(above.loc[line])]
    if wide.empty:
        return Table(path, cells.loc[first:].rename(columns=lambda index: str(index + 1)), str(place + 1), False)
    # A row with numbers is more likely a first row whose image is missing.
    worded = wide[[not above.loc[line].str.fullmatch(r"-?[\d.]+").any() for line in wide.index]]
    line = named[0] if named else (wide if worded.empty or worded.max() < wide.max() else worded).idxmax()
    header, body = cells.loc[line], cells.loc[line + 1 :]
    body = body[(body != header).any(axis=1)]
    spilt = body.loc[:, header[header != ""].index[-1] + 1 :].ne("").any(axis=1)
    if spilt.any():
        raise UsageError(
            f"Line {spilt.idxmax()} of {path} has more cells than the header. Quote text with a {separator!r}."
        )
    header = header.mask((header == "") & (header.index == place), "file")
    repeated = [name for name, count in Counter(header).items() if name and count > 1]
    require(not repeated, f"The header of {path} repeats {repeated}.")
    return Table(path, body.loc[:, header != ""].rename(columns=header), header[place])


def _read_records(path: Path, files: ImageFiles) -> Table | None:
    if path.suffix.lower() == ".parquet":
        records = pd.read_parquet(path).to_dict("records")
    else:
        records = [_record(line, n) for n, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1)]
    if not all(isinstance(record, dict) for record in records):
        return None
    cells = _tidy(pd.DataFrame([{key.strip(): _text(value) for key, value in row.items()} for row in records]))
    best = _file_columns(cells.head(_HEAD_ROWS).to_numpy().tolist(), path, files)
    return Table(path, cells, cells.columns[best[0]]) if best else None


def _record(line: str, number: int) -> Any:
    try:
        return json.loads(line) if line.strip() else {}
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number} is not one JSON value ({error.msg}).") from error


def _file_columns(rows: list[list[str]], table: Path, files: ImageFiles) -> list[int]:
    """The columns that name the most images."""
    role, width = split_role(table.stem) or "train", max(map(len, rows), default=0)
    columns = [[row[index] for row in rows if len(row) > max(index, 1) and row[index]] for index in range(width)]
    # Names with a suffix come first, since they mostly need no search of the folder.
    scores = [sum(bool(files.find(cell, table.parent)) for cell in filter(has_image_suffix, {*c})) for c in columns]
    if not any(scores):
        bare = [sum(len(files.find(cell, table.parent, role)) == 1 for cell in set(column)) for column in columns]
        # A column of numbers may match a few names by chance.
        scores = [count * (2 * count >= len(column)) for count, column in zip(bare, columns, strict=True)]
    best = max(scores, default=0)
    return [index for index, score in enumerate(scores) if score == best > 0]


def _tidy(cells: pd.DataFrame) -> pd.DataFrame:
    cells = cells.fillna("").map(str.strip).set_axis(range(1, len(cells) + 1))
    return cells[(cells != "").any(axis=1)]


def _text(value: Any) -> str:
    """A list of one is its item. A longer one keeps its brackets, by which it is known later."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list) and len(value) < 2:
        return _text(value[0]) if value else ""
    return "" if value is None or value != value else str(value)


def _existing(cell: str, folder: Path) -> list[str]:
    path = os.path.normpath(os.path.join(folder, cell))  # noqa: PTH118
    return [path] if has_image_suffix(cell) and os.path.isfile(path) else []  # noqa: PTH113


def _key(text: str) -> str:
    return unicodedata.normalize("NFKC", text.casefold())
