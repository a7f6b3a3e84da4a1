"""Files that ship with the package, and writes that a crash cannot leave half done."""

import fcntl
import json
import logging
import os
import shutil
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hf_nullspace.errors import UsageError, require

logger = logging.getLogger(__name__)

_STAGING = ".nullspace-staging"
_COMMITTED = ".nullspace-committed"
_holders: set[tuple[int, Path]] = set()


def shipped(name: str) -> Path:
    """`recipes` or `model_cards`: inside the package when it came from a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def is_path(name: str | os.PathLike[str]) -> bool:
    """True for a name that cannot be a Hub id."""
    return not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1


def is_local(name: str | os.PathLike[str]) -> bool:
    """Also true where `name` starts with an existing folder: a mistyped `photos/may` must not fetch a stranger's."""
    return is_path(name) or Path(Path(name).parts[0] if name else "").exists()


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()


def write_together(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replace these files of `folder`, all or none, and leave its other contents alone.

    The files are written to a staging folder, whose renaming is the moment of commitment, and are then moved into
    place one by one. After a crash among those moves, `current` still finds the new version of every file, and the
    next write finishes them.
    """
    folder.mkdir(parents=True, exist_ok=True)
    _finish_commit(folder)
    _require_no_link(folder, files)
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)
    try:
        for name, content in files.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).write_bytes(content)
        for path in [*staging.rglob("*"), staging]:
            _flush(path)
        staging.rename(folder / _COMMITTED)
    except OSError as error:
        shutil.rmtree(staging, ignore_errors=True)
        raise UsageError(f"Cannot write to {folder}: {error.strerror}. What was there before is unchanged.") from error
    _flush(folder)
    _finish_commit(folder)


def current(folder: Path, name: str) -> Path:
    """Where the latest committed version of a file of `write_together` lies."""
    pending = folder / _COMMITTED / name
    return pending if pending.exists() else folder / name


def is_vacant(folder: Path) -> bool:
    """True if the path is free, or is a folder with nothing in it but what an uncommitted write left."""
    return not folder.exists() or (folder.is_dir() and all(path.name == _STAGING for path in folder.iterdir()))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder, once no other process or thread does. A folder made for this goes again if it stays empty."""
    holder = (threading.get_ident(), folder.resolve())
    if holder in _holders:
        yield
        return
    while True:
        made = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                logger.warning("Another command is changing %s. Waiting for it.", folder)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if os.fstat(descriptor).st_nlink:  # or else the holder removed it
                _holders.add(holder)
                try:
                    yield
                finally:
                    _holders.remove(holder)
                    if made and not any(folder.iterdir()):
                        folder.rmdir()
                return
        finally:
            os.close(descriptor)


def _flush(path: Path) -> None:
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
            if path.is_dir():
                path.rmdir()
            else:
                target = folder / path.relative_to(committed)
                target.parent.mkdir(exist_ok=True)
                path.replace(target)
        committed.rmdir()
