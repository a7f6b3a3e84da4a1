"""Files that ship with the package, and writes that a crash cannot leave half done."""

import json
import logging
import os
import shutil
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from hf_nullspace.errors import UsageError, require

logger = logging.getLogger(__name__)

_STAGING = ".nullspace-staging"
_COMMITTED = ".nullspace-committed"
_REMOVED = ".nullspace-removed"
"""The ending of an empty file that stands for another's removal."""
_LOCK, _UNFINISHED = ".nullspace-lock", ".nullspace-unfinished"
_holders: set[tuple[int, Path]] = set()


def shipped(name: str) -> Path:
    """`recipes` or `model_cards`: inside the package when it came from a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def is_path(name: str | os.PathLike[str]) -> bool:
    """True for a name that cannot be a Hub id."""
    if not isinstance(name, str):
        return True
    return name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name or is_absolute(name)


def is_absolute(name: str) -> bool:
    """On any system: a saved model may name a folder of another."""
    return name.startswith("/") or PureWindowsPath(name).is_absolute()


def is_local(name: str | os.PathLike[str]) -> bool:
    """Also true where `name` starts with an existing folder: a mistyped `photos/may` must not fetch a stranger's."""
    return is_path(name) or Path(Path(name).parts[0] if name else "").exists()


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()


def write_together(folder: Path, files: Mapping[str, bytes | None], modes: Mapping[str, int] | None = None) -> None:
    """Replace these files of `folder`, and remove those given as None: all or none. Its other contents are left alone.

    The files are written to a staging folder, whose renaming is the moment of commitment, and are then moved into
    place one by one. After a crash among those moves, `current` still finds the new version of every file, and the
    next write finishes them.

    Args:
        modes: The permissions of some files. Any other keeps those that it has, or follows the umask if it is new.
    """
    folder.mkdir(parents=True, exist_ok=True)
    _finish_commit(folder)
    _require_no_link(folder, files)
    modes = modes_of(folder, files) | dict(modes or {})
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)
    try:
        for name, content in files.items():
            path = staging / (name + _REMOVED if content is None else name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                if content is not None and name in modes:
                    path.chmod(modes[name])  # while it is still empty
                file.write(content or b"")
                file.flush()
                os.fsync(file.fileno())
        for path in {staging, *((staging / name).parent for name in files)}:
            _flush_folder(path)
        staging.rename(folder / _COMMITTED)
    except OSError as error:
        shutil.rmtree(staging, ignore_errors=True)
        raise UsageError(f"Cannot write to {folder}: {error.strerror}. What was there before is unchanged.") from error
    _flush_folder(folder)
    _finish_commit(folder)


def current(folder: Path, name: str) -> Path:
    """Where the latest committed version of a file of `write_together` lies. If it was removed, nothing is there."""
    pending = folder / _COMMITTED / name
    return pending if pending.exists() or pending.with_name(pending.name + _REMOVED).exists() else folder / name


def modes_of(folder: Path, names: Iterable[str]) -> dict[str, int]:
    paths = {name: current(folder, name) for name in names}
    return {name: path.stat().st_mode & 0o777 for name, path in paths.items() if path.is_file()}


def is_vacant(folder: Path) -> bool:
    """True if the path is free, or is a folder with nothing in it but what an unfinished write left."""
    if not folder.is_dir():
        return not folder.exists()
    return {path.name for path in folder.iterdir()} <= {_STAGING, _LOCK, _UNFINISHED, *_unfinished(folder)}


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """An empty folder for a library to write files in, which then move to the vacant `folder` and follow the umask.

    If this fails or is killed, `folder` still counts as vacant. It is not replaced, since it may be a mount point.
    """
    with locked(folder):
        require(is_vacant(folder), f"{folder} is not empty. Choose a new folder; nothing in this one was touched.")
        _require_no_link(folder, [])
        for name in _unfinished(folder):
            (folder / name).unlink()
        (folder / _UNFINISHED).unlink(missing_ok=True)
        staging = folder / _STAGING
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
            paths, mode = list(staging.iterdir()), staging.stat().st_mode & 0o666
            (folder / _UNFINISHED).write_text("\n".join(path.name for path in paths), encoding="utf-8")
            for path in paths:
                path.chmod(mode)  # safetensors makes its files private
                path.rename(folder / path.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        (folder / _UNFINISHED).unlink()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder, once no other process or thread does. A folder made for this goes again if it stays empty."""
    from filelock import FileLock, Timeout  # here, since `--help` needs none of it

    holder = (threading.get_ident(), folder.resolve())
    if holder in _holders:
        yield
        return
    lock = FileLock(folder / _LOCK)
    while not lock.is_locked:
        made = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # the holder has removed the folder
            try:
                lock.acquire(blocking=False)
            except Timeout:
                logger.warning("Another command is changing %s. Waiting for it.", folder)
                lock.acquire()
    _holders.add(holder)
    try:
        yield
    finally:
        _holders.remove(holder)
        # Before the release, so that a waiter sees that its file is gone. Windows refuses, and removes it on release.
        with suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()
        if made:
            with suppress(OSError):
                folder.rmdir()


def _unfinished(folder: Path) -> set[str]:
    """The files that `filling` had moved into the folder when it was stopped."""
    listing = folder / _UNFINISHED
    names = listing.read_text(encoding="utf-8").splitlines() if listing.is_file() else []
    return {path.name for path in folder.iterdir()} & set(names)


def _flush_folder(path: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _require_no_link(folder: Path, names: Iterable[str | Path]) -> None:
    """In a folder from elsewhere, a link could lead a write to any place."""
    for subfolder in {_STAGING, _COMMITTED, *(str(parent) for name in names for parent in Path(name).parents[:-1])}:
        require(not (folder / subfolder).is_symlink(), f"{folder / subfolder} is a link. Remove it.")


def _finish_commit(folder: Path) -> None:
    committed = folder / _COMMITTED
    if committed.is_dir():
        _require_no_link(folder, [])
        paths = sorted(committed.rglob("*"), reverse=True)  # a folder's files come before it
        _require_no_link(folder, (path.relative_to(committed) for path in paths))
        for path in paths:
            target = folder / path.relative_to(committed)
            if path.is_dir():
                path.rmdir()
            elif path.name.endswith(_REMOVED):
                target.with_name(path.name.removesuffix(_REMOVED)).unlink(missing_ok=True)
                path.unlink()
            else:
                target.parent.mkdir(exist_ok=True)
                path.replace(target)
        committed.rmdir()
