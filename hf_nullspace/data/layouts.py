"""The rules that decide how a folder holds labelled images. docs/data.md states them for users."""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from hf_nullspace.data.folders import class_folders, is_container, is_date, is_side_folder, refusal
from hf_nullspace.data.names import class_key, some
from hf_nullspace.data.packaged import packaged_file, packaged_folder
from hf_nullspace.data.reading import Layout, Part, Reading
from hf_nullspace.data.split_names import find_split, split_role, split_roles, splits_for
from hf_nullspace.data.table_files import TABLE_SUFFIXES, ImageFiles, Table, read_table
from hf_nullspace.data.tables import (
    find_tables,
    guessed_labels,
    has_labels,
    is_named_for_labels,
    is_standard,
    table_layout,
)
from hf_nullspace.data.walk import MAX_DEPTH, Tree
from hf_nullspace.errors import UsageError, require

# An archive may have a few pictures for its README.
_MAX_COVER_IMAGES = 3


def file_layout(path: Path, reading: Reading) -> Layout:
    require(
        path.suffix.lower() in TABLE_SUFFIXES,
        f"The dataset {str(path)!r} is a file, and no CSV, JSON Lines or Parquet table. "
        "Unpack an archive, save a workbook as CSV UTF-8, or name a folder or a Hub id.",
    )
    if packaged := packaged_file(path):
        return packaged
    files = ImageFiles(Tree(), path.parent, is_dataset=False)
    table = read_table(path, files, reading.image_column)
    if table is None:
        raise UsageError(f"{path} has no column that names images under {path.parent}, with labels in another.")
    layout = table_layout([table], files, reading)
    # Whoever names test.csv means its rows, for any command.
    return layout if len(layout.splits) > 1 else Layout({"train": next(iter(layout.splits.values()))}, False)


def folder_layout(tree: Tree, folder: Path, reading: Reading, in_split: bool = False, depth: int = 0) -> Layout:
    require(depth <= MAX_DEPTH, f"{folder} lies in folders more than {MAX_DEPTH} deep.")
    if not in_split and (packaged := packaged_folder(tree, folder)):
        return packaged
    files = ImageFiles(tree, folder)
    tables = [] if reading.class_folders else find_tables(files, reading)
    if not tables:
        return _by_folders(tree, folder, reading, in_split, depth)

    labelled = [table for table in tables if has_labels(table, reading)]
    labelled = labelled or [t for t in tables if t.has_header and is_named_for_labels(t.path) and guessed_labels(t)]
    folders, classes = None, None
    with suppress(UsageError):
        folders = _by_folders(tree, folder, reading, in_split, depth)
        classes = _labels_of(folders)
    if folders and classes and not (labelled and _overrules(labelled, files, reading, folders, classes)):
        return folders
    layout = table_layout(labelled or tables, files, reading, in_split)
    if folders and folders.has_splits:
        roles = [role for role in ("train", "test", "validation") if splits_for(layout.splits, role)]
        covered = {*splits_for(folders.splits, *roles), *layout.splits}
        rest = {name: read for name, read in folders.splits.items() if name not in covered}
        layout.splits |= rest
        layout.skipped = [path for path in layout.skipped if files.split_of(path)[0].lower() not in rest]
        layout.has_splits = True
    return layout


def _overrules(
    tables: list[Table], files: ImageFiles, reading: Reading, folders: Layout, classes: dict[str, str]
) -> bool:
    """Whether tables with labels count for more than class folders that could be read too."""
    sure = [table.path for table in tables if has_labels(table, reading)]
    if sure and (reading.label_column not in (None, "label") or any(map(is_standard, sure))):
        return True
    meant = any(map(is_named_for_labels, sure))
    try:
        layout = table_layout(tables, files, reading)
        if find_split("train", layout.splits) is None:
            return folders.has_splits
        labels = _labels_of(layout)
    except UsageError:
        return meant
    pairs = {(class_key(classes[path]), class_key(label)) for path, label in labels.items() if path in classes}
    if len(layout.splits) > len(folders.splits) or (meant and folders.has_splits and len(layout.splits) > 1):
        return True
    one_to_one = len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})
    if one_to_one and all(label == name or label.isdigit() for name, label in pairs):
        return False
    if not meant:
        raise UsageError(
            f"The folders of {files.root} and the table {some([table.path.name for table in tables])} give its images "
            "different classes. Name the table in place of the folder, or pass --class_folders top."
        )
    return True


def _labels_of(layout: Layout) -> dict[str, str]:
    """The label of each path of the training split, or of the first."""
    dataset = layout.splits[find_split("train", layout.splits) or next(iter(layout.splits))]().dataset
    images, labels = dataset.data.columns[:2]
    return {image["path"]: label for image, label in zip(images.to_pylist(), labels.to_pylist(), strict=True)}


def _by_folders(tree: Tree, folder: Path, reading: Reading, in_split: bool, depth: int) -> Layout:
    if not in_split and (names := _split_folders(tree, folder, reading)):
        train = find_split("train", split_roles(names))
        keys = {"train" if name == train else name.lower(): name for name in names}
        require(len(keys) == len(names), f"{folder} has splits whose names differ only in case: {some(names)}.")
        readers = {key: cache(partial(_read_split, tree, folder / name, reading)) for key, name in keys.items()}
        return Layout({**readers}, skipped=tree.outside(folder, names))
    if wrapper := _wrapper(tree, folder, reading, in_split):
        layout = folder_layout(tree, folder / wrapper, reading, in_split, depth + 1)
        layout.wrappers.insert(0, wrapper)
        layout.skipped += tree.outside(folder, [wrapper])
        return layout
    return class_folders(tree, folder, reading, in_split)


def _read_split(tree: Tree, folder: Path, reading: Reading) -> Part:
    layout = folder_layout(tree, folder, reading, in_split=True)
    part = layout.splits["train"]()
    return part._replace(skipped=[*layout.skipped, *part.skipped])


def _split_folders(tree: Tree, folder: Path, reading: Reading) -> list[str]:
    """The subfolders, if they are splits. `train` may also be a class, like `bus`."""
    names = tree.filled(folder)
    roles = split_roles(names)
    others = [name for name in names if name not in roles]
    main = [name for name in roles if roles[name] == "train"] or [name for name in roles if roles[name] != "other"]
    if not main:
        return []
    first = folder / main[0]
    inner, is_flat = tree.filled(first), bool(tree.listing(first).images)
    if reading.class_folders == "top":
        return names if not is_flat and (not others or len(roles) > 1) else []
    if not others or (not reading.class_folders and find_tables(ImageFiles(tree, first), reading)):
        return names
    if is_flat or roles[main[0]] != "train":
        return []
    if len(roles) > 1:
        return names
    if len(inner) > 1 and not reading.class_folders and (len(others) < 3 or set(inner) & set(others)):
        raise refusal(tree, folder, f"has {main[0]}/, which may be a split or a class. If it is a split, name {first}.")
    return []


def _wrapper(tree: Tree, folder: Path, reading: Reading, in_split: bool) -> str | None:
    """The one subfolder that holds everything, unless it is a class."""
    loose, folders, _ = tree.listing(folder)
    names = tree.filled(folder) or folders
    main = [name for name in names if not is_side_folder(name)]
    names = main if len(main) == 1 and not tree.listing(folder / main[0]).images else names
    if len(names) != 1 or len(loose) > _MAX_COVER_IMAGES:
        return None
    name, child = names[0], folder / names[0]
    inner, images = tree.filled(child), tree.listing(child).images
    is_plain = is_container(name) or bool(split_role(name)) or name == folder.name
    if not inner and not images:
        return name if tree.listing(child).others or tree.listing(child).folders else None
    if reading.class_folders:
        return name if inner and not images and (is_plain or _split_folders(tree, child, reading)) else None
    if any(has_labels(table, reading) for table in find_tables(ImageFiles(tree, child), reading)):
        return name
    if not inner:
        return name if is_plain and find_tables(ImageFiles(tree, child), reading) else None
    roles = split_roles(inner)
    if roles and not any(tree.filled(child / split) or tree.listing(child / split).others for split in roles):
        if len(roles) == len(inner) and not is_plain:  # robin/train/*.jpg, or a download with no labels
            raise refusal(tree, folder, f"has only {name}/, whose splits have no labels unless that is their class.")
        return name
    if is_plain or roles:
        return name
    only = child / inner[0]
    if len(inner) == 1 and (images or (in_split and is_container(inner[0]) and not tree.filled(only))):
        return None
    if len(images) > _MAX_COVER_IMAGES:
        return None
    is_one_class = len(inner) == 1 and not tree.filled(only) and not tree.listing(only).others
    if images or is_one_class or all(map(is_date, inner)):
        why = f"has only {name}/, which may be one class, or a wrapper around the classes {some(inner)}."
        raise refusal(tree, folder, why)
    return name
