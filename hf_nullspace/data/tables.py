"""Tables of file names and labels as a dataset."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from hf_nullspace.data.columns import label_like, may_hold_classes
from hf_nullspace.data.names import class_key, no_label_markers, some, words
from hf_nullspace.data.reading import Layout, Part, Reading, Unlabelled, files_dataset
from hf_nullspace.data.split_names import split_role, split_roles
from hf_nullspace.data.table_files import TABLE_SUFFIXES, ImageFiles, Table, read_table
from hf_nullspace.errors import UsageError, require, unknown

_STANDARD = ("metadata", "_classes")
"""The names that Hugging Face and Roboflow give their tables."""
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "": False}
_SPLIT_COLUMNS = ("split", "set", "subset", "dataset", "partition", "usage", "phase")


class Row(NamedTuple):
    table: Table
    line: int
    files: list[str]


def is_standard(path: Path) -> bool:
    return path.stem.lower() in _STANDARD


def is_named_for_labels(path: Path) -> bool:
    named = {"label", "labels", "annotations", "groundtruth", "truth"} & set(words(path.stem))
    return bool(is_standard(path) or named or split_role(path.stem))


def find_tables(files: ImageFiles, reading: Reading) -> list[Table]:
    """The tables that name images: in the root, in a subfolder without images, or by a standard name in any other."""
    tree, root = files.tree, files.root
    paths, filled = [root / name for name in tree.listing(root).others], tree.filled(root)
    splits = split_roles(filled)
    for folder in tree.listing(root).folders if filled else ():
        inside = (root / folder / name for name in tree.listing(root / folder).others if folder not in splits)
        paths += [path for path in inside if is_standard(path) or (folder not in filled and is_named_for_labels(path))]
    tables = []
    for path in paths:
        suffix, wanted = path.suffix.lower(), is_named_for_labels(path)
        is_side_file = path.name.startswith((".", "~$")) or "submission" in path.stem.lower()
        if suffix in TABLE_SUFFIXES and not is_side_file and (wanted or suffix not in (".txt", ".parquet")):
            try:
                table = read_table(path, files, reading.image_column)
            except UsageError:
                if wanted:
                    raise
                continue
            tables += [table] if table else []
    return tables


def has_labels(table: Table, reading: Reading) -> bool:
    """Whether a column is sure to hold the labels."""
    chosen = reading.label_column and table.column(reading.label_column)
    return bool(chosen or label_like(_other_columns(table)) or _flag_columns(table))


def guessed_labels(table: Table) -> list[str]:
    """The one column that could hold the labels, if its values repeat as ids and captions do not."""
    possible = [column for column in _other_columns(table) if may_hold_classes(column)]
    return possible if len(possible) == 1 and table.cells[possible[0]].duplicated().any() else []


def table_layout(tables: list[Table], files: ImageFiles, reading: Reading, in_split: bool = False) -> Layout:
    """A row's split is that of its split column, or else of its table's name, or else of its image's folder."""
    roles = split_roles(table.path.stem for table in tables)
    if "train" in roles.values():
        tables = [table for table in tables if table.path.stem in roles]
    unnamed = [table for table in tables if table.path.stem not in roles]
    unnamed = (
        [t for t in unnamed if is_standard(t.path)] or [t for t in unnamed if is_named_for_labels(t.path)] or unnamed
    )
    require(
        len({table.path.stem.lower() for table in unnamed}) <= 1,
        f"{files.root} has several tables of labels: {some([table.path.name for table in unnamed])}. "
        "Name the one to read in place of the folder.",
    )
    tables = unnamed + [table for table in tables if table.path.stem in roles]

    splits: dict[str, list[Row]] = defaultdict(list)
    for table in tables:
        stem, column = table.path.stem, _split_column(table)
        own = _split_key(stem, roles[stem]) if stem in roles else ""
        names = table.cells[column].str.lower() if column else pd.Series(own, table.cells.index)
        role_of = {name: split_role(name) for name in names.unique()}
        for line, cell, name in zip(table.cells.index, table.cells[table.file_column], names, strict=True):
            found = files.find(cell, table.path.parent, role_of[name] or "train")
            if not name and found and not column and (place := files.split_of(found[0]))[1]:
                name = _split_key(*place)
            splits["" if in_split else name].append(Row(table, line, found))
    has_splits = list(splits) != [""]
    if unplaced := splits.pop("", None):
        splits["train" if not has_splits or "train" not in splits else "unassigned"] = unplaced
    used = {path for rows in splits.values() for row in rows for path in row.files} | {str(t.path) for t in tables}
    readers = {name: partial(_read, rows, reading) for name, rows in splits.items()}
    return Layout({**readers}, has_splits, skipped=files.unused(used))


def _split_key(name: str, role: str | None) -> str:
    """`trainLabels` and `train_images` are both `train`."""
    return next((word for word in words(name) if split_role(word) == role and word.isalpha()), name.lower())


def _split_column(table: Table) -> str | None:
    named = (column for column in table.cells if "".join(words(column)) in _SPLIT_COLUMNS)
    return next((column for column in named if any(map(split_role, table.cells[column].unique()))), None)


def _other_columns(table: Table) -> list[str]:
    return [column for column in table.cells if column not in (table.file_column, _split_column(table))]


def _flag_columns(table: Table) -> list[str]:
    """The classes of a table that has a column of 0 and 1 for each."""
    columns, is_roboflow = _other_columns(table), table.path.stem.lower() == "_classes"
    if not table.has_header or (not is_roboflow and (len(columns) < 2 or label_like(columns))):
        return []
    # One stray cell must not turn a column of flags into the classes 0 and 1.
    if is_roboflow:
        return [column for column in columns if table.cells[column].str.match(r"(?i)\d|true|false").any()]
    return columns if all(table.cells[column].str.lower().isin(_FLAGS).mean() >= 0.5 for column in columns) else []


def _flagged(table: Table, classes: list[str], reading: Reading) -> dict[int, list[str]]:
    markers, labels = no_label_markers(classes, reading.no_label), {}
    for line, *row in table.cells[classes].itertuples():
        stray = [cell for cell in row if cell.lower() not in _FLAGS]
        require(not stray, f"Line {line} of {table.path} has {some(stray)}, where each class has a column of 0 and 1.")
        flags = zip(classes, row, strict=True)
        labels[line] = [name for name, cell in flags if _FLAGS[cell.lower()] and name not in markers]
    return labels


def _labels(table: Table, reading: Reading) -> dict[int, list[str]]:
    """Each line's labels."""
    cells, chosen = table.cells, reading.label_column and table.column(reading.label_column)
    if not chosen and reading.label_column not in (None, "label"):
        raise unknown("label_column", str(reading.label_column), cells)
    if not chosen and (classes := _flag_columns(table)):
        return _flagged(table, classes, reading)
    column = chosen or _label_column(table)
    values = cells[column]
    # pandas saves whole numbers as 1.0 once a column has a gap.
    if values.str.fullmatch(r"(-?\d+(\.0)?)?").all():
        values = values.str.removesuffix(".0")
    spellings = {class_key(value): value for value in values.value_counts().index[::-1]}  # the commonest wins
    values = values.map(lambda value: spellings[class_key(value)])
    distinct = set(values)
    distinct -= no_label_markers(distinct, reading.no_label, typed=True)
    settle = f"If each is the name of one class, pass --label_column {column!r}."
    if not chosen and distinct and all(re.fullmatch(r"-?\d*[.,]?\d+", value) for value in distinct):
        fraction = next((value for value in values if re.search("[.,]", value)), None)
        require(not fraction, f"The column {column!r} of {table.path} holds numbers such as {fraction}. {settle}")
    for line, value in values.drop_duplicates().items():
        parts = re.split(r"\s*[,;|]\s*" if re.search("[,;|]", value) else " ", value)
        where = f"Line {line} of {table.path} gives {cells[table.file_column][line]} several labels: {value}."
        require(not re.fullmatch(r"\[.*[, ].*\]|\{.*:.*\}", value), f"{where} An image has one class.")
        require(chosen or len(parts) < 2 or not distinct.issuperset(parts), f"{where} {settle}")
    return {line: [value] if value in distinct else [] for line, value in values.items()}


def _label_column(table: Table) -> str:
    others = _other_columns(table)
    if table.path.name == "val_annotations.txt":  # TinyImageNet's, in which a box follows the class
        return others[0]
    if not label_like(others) and not any(map(may_hold_classes, others)):
        raise Unlabelled(
            f"The table {table.path} has no column of labels among {list(table.cells)}. See --label_column."
        )
    likely = label_like(others) or guessed_labels(table)
    require(len(likely) == 1, f"Set --label_column to the column of {table.path} with the classes: one of {others}.")
    return likely[0]


def _read(rows: list[Row], reading: Reading) -> Part:
    tables = {row.table.path: row.table for row in rows}
    labels_of = {path: _labels(table, reading) for path, table in tables.items()}
    labels: dict[str, str] = {}
    faults = []
    for table, line, found in rows:
        names = labels_of[table.path][line]
        if len(found) == 1 and names and class_key(labels.setdefault(found[0], names[0])) != class_key(names[0]):
            names = [labels[found[0]], *names]
        if len(names) > 1:
            fault = f"has several labels, {some(names)}, where an image has one class"
        elif names and len(found) != 1:
            fault = f"may be any of {some(found, 3)}" if found else "is not among the images"
        else:
            continue
        faults.append(f"{table.path}, line {line}: {table.cells[table.file_column][line]!r} {fault}")
    require(not faults, "\n  ".join([f"{len(faults)} rows cannot be used:", *faults[:20]]))
    layout = f"the table {some(sorted({path.name for path in tables}))}"
    if not labels:
        raise Unlabelled(f"No row of {some(list(map(str, tables)))} has a label.")
    gaps = sum(not labels_of[row.table.path][row.line] for row in rows)
    dataset = files_dataset(labels, reading.image_column or "image", reading.label_column or "label")
    return Part(dataset, layout, [f"Rows with no label, left out: {gaps:,}."] if gaps else [])
