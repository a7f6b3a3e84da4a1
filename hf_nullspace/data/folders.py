"""Class folders as a dataset.

The `imagefolder` loader of `datasets` guesses splits from words in file names, and so drops or mislabels a class
named `test tube` or a file named `val_1.jpg`. This module walks the folder itself.
"""

import os
import re
from collections import Counter
from functools import partial
from pathlib import Path

from hf_nullspace.data.names import no_label_markers, require_few_enough, some
from hf_nullspace.data.reading import Layout, Part, Reading, Unlabelled, files_dataset
from hf_nullspace.data.split_names import split_role, split_roles
from hf_nullspace.data.walk import Tree
from hf_nullspace.errors import UsageError, require

_CONTAINER = re.compile(r"(all[ _-]?)?(images|imgs?|jpegimages|data|dataset)([ _-]?\d+)?|(batch|shard|fold)[ _-]?\d+")
# Among other classes, these are classes too.
_CONTAINER_IF_ALONE = re.compile(r"image|photos|pictures|pics|files|jpe?g|png|raw|archive|export|input|all")
_SIDE_FOLDER = re.compile(r"annotations?|labels|lists|meta|metadata|docs?|scripts|code|models?|logs|samples?|assets")
_LABEL_FILE = re.compile(r".*(labels?|metadata|_classes|annotations|train).*\.(csv|tsv|jsonl?|xlsx?|ods|numbers)")
_TAKEN = (
    "Labelled images are CLASS/*.jpg, or images with a table of file names and labels, either of which may lie under "
    "train/ and test/. --class_folders top takes the folders as classes whatever their names, and --class_folders "
    "innermost those that hold the images."
)


def refusal(tree: Tree, folder: Path, why: str, kind: type[UsageError] = UsageError) -> UsageError:
    return kind(f"{folder} {why}\nIt holds {tree.describe(folder)}.\n{_TAKEN}")


def is_container(name: str, alone: bool = True) -> bool:
    """Whether a folder's name says only that there are files in it."""
    return bool(_CONTAINER.fullmatch(name.lower()) or (alone and _CONTAINER_IF_ALONE.fullmatch(name.lower())))


def is_side_folder(name: str) -> bool:
    return bool(_SIDE_FOLDER.fullmatch(name.lower()))


def is_date(name: str) -> bool:
    return bool(re.fullmatch(r"(19|20)\d\d([-_. ]\d\d){0,2}", name))


def class_folders(tree: Tree, root: Path, reading: Reading, in_split: bool) -> Layout:
    """`root/CLASS/...` with images at any depth, or `root/CLASS/SPLIT/...`."""
    (loose, folders, _), filled = tree.listing(root), tree.filled(root)
    if not folders or (loose and not filled):
        raise refusal(tree, root, "has no class folders, and no table that labels its images.", Unlabelled)
    if loose:
        raise refusal(tree, root, f"has {len(loose)} images outside any class folder, such as {some(loose, 3)}.")
    require_few_enough(len(folders))
    markers = no_label_markers(folders, reading.no_label)
    empty = [name for name in sorted({*folders} - {*filled} - markers) if not is_side_folder(name)]
    require(not empty, f"These class folders of {root} hold no image: {', '.join(empty)}.")
    classes = [name for name in filled if name not in markers]
    if not classes:
        raise refusal(tree, root, "has no labelled image.", Unlabelled)

    inner = {name: tree.filled(root / name) for name in classes}
    if not in_split and all(_holds_only_splits(tree, root / name) for name in classes):
        splits: dict[str, dict[str, Path]] = {}
        for name in classes:
            for split in inner[name]:
                splits.setdefault(split.lower(), {})[name] = root / name / split
        readers = {split: partial(_read, tree, found, reading, []) for split, found in splits.items()}
        return Layout({**readers}, skipped=tree.outside(root, classes))
    if reading.class_folders is None:
        _require_classes(tree, root, inner, in_split)
    read = partial(_read, tree, {name: root / name for name in classes}, reading, tree.outside(root, classes))
    return Layout({"train": read}, has_splits=False)


def _holds_only_splits(tree: Tree, folder: Path) -> bool:
    names = tree.filled(folder)
    roles = split_roles(names)
    flat = not any(tree.filled(folder / name) for name in roles)
    return len(roles) == len(names) and "train" in roles.values() and flat and not tree.listing(folder).images


def _require_classes(tree: Tree, root: Path, inner: dict[str, list[str]], in_split: bool) -> None:
    """Refuse folders that are more likely something else. `inner` has the subfolders of each."""
    alone, roles = len(inner) == 1, split_roles(inner)
    if alone and (unused := [name for name in tree.listing(root).others if _LABEL_FILE.fullmatch(name.lower())]):
        why = (
            f"has one folder of images, and {unused[0]}, which is no CSV or JSON Lines table of their names and labels."
        )
        raise refusal(tree, root, why)
    for name, below in inner.items():
        # Trains, valid tickets and extra-large sizes are classes, as long as nothing else looks like a split.
        is_word = (
            name.lower() in ("train", "training", "valid") and len(set(roles.values()) - {"other"}) == 1 and not alone
        )
        is_split = name in roles and not is_word and (roles[name] != "other" or alone)
        if is_split or is_container(name, alone) or (alone and in_split and name.lower() in ("unknown", root.name)):
            why = f"has no labels for the images in {name}/, whose name is not that of a class."
            raise refusal(tree, root, why, Unlabelled if alone else UsageError)
        if {"train", "test"} <= set(split_roles(below).values()) or any(
            split_role(child) == "train" and len(tree.filled(root / name / child)) > 1 for child in below
        ):
            raise refusal(tree, root, f"has splits inside {name}/, and other folders too. Name the one to read.")
    grids = Counter(
        tuple(below)
        for name, below in inner.items()
        if len(below) > 1 and not tree.listing(root / name).images and not all(map(is_date, below))
    )
    if not alone and list(grids.values()) == [len(inner)]:
        raise refusal(tree, root, f"has {some(next(iter(grids)))} in every folder, so either level may be the classes.")


def _read(tree: Tree, folders: dict[str, Path], reading: Reading, skipped: list[str]) -> Part:
    labels: dict[str, str] = {}
    joined = []
    places: dict[str, set[tuple[str, ...]]] = {}
    for name, folder in folders.items():
        paths = list(tree.images(folder))
        parents = {parent: _below(folder, parent) for parent in set(map(os.path.dirname, paths))}
        if reading.class_folders == "innermost":
            for below in parents.values():
                places.setdefault((name, *below)[-1], set()).add((name, *below))
            labels |= {path: (name, *parents[os.path.dirname(path)])[-1] for path in paths}  # noqa: PTH120
        else:
            labels |= dict.fromkeys(paths, name)
            if count := len(set(parents.values()) - {()}):
                joined.append(f"{name} ({count})")
    require(
        not {"train", "test"} <= set(split_roles(places).values()),
        f"The innermost folders, such as {some(sorted(places))}, are named as splits and not as classes.",
    )
    notes = []
    if joined:
        notes.append(
            f"These classes take in subfolders: {some(joined, 20)}. --class_folders innermost makes classes of those."
        )
    if shared := [f"{name} ({len(found)})" for name, found in places.items() if len(found) > 1]:
        notes.append(f"These classes join folders of one name: {some(shared, 20)}.")
    unused = [path for folder in folders.values() for path in tree.files(folder) if path not in labels]
    return Part(files_dataset(labels), "class folders", notes, skipped + unused)


def _below(folder: Path, inner: str) -> tuple[str, ...]:
    """The subfolders on the way to `inner` that could be classes."""
    return tuple(name for name in Path(inner).relative_to(folder).parts if not is_container(name, alone=False))
