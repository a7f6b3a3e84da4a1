import errno
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hf_nullspace import UsageError
from hf_nullspace.files import current, is_path, is_vacant, locked, write_together

OLD = {"a": b"old a", "b": b"old b", "c": b"old c"}
NEW = {"a": b"new a", "b": b"new b", "c": b"new c"}


def read(folder):
    return {name: current(folder, name).read_bytes() for name in OLD}


def write_and_crash(folder, files, moment, monkeypatch):
    """Fail at the given call among those that change the disk. False if the write has fewer calls."""
    calls = itertools.count()

    def failing(function):
        def call(*args, **kwargs):
            if next(calls) == moment:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for owner, name in [(os, "fsync"), (Path, "rename"), (Path, "replace"), (Path, "rmdir")]:
            patch.setattr(owner, name, failing(getattr(owner, name)))
        try:
            write_together(folder, files)
        except OSError, UsageError:
            return True
    return False


@pytest.mark.parametrize("moment", range(10))
def test_a_crash_leaves_the_old_files_or_the_new(moment, tmp_path, monkeypatch):
    write_together(tmp_path, OLD)
    (tmp_path / "notes.txt").write_text("mine")

    assert write_and_crash(tmp_path, NEW, moment, monkeypatch)
    assert read(tmp_path) == (OLD if moment < 5 else NEW)

    write_together(tmp_path, OLD)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == OLD | {"notes.txt": b"mine"}


def test_a_failed_first_write_leaves_the_folder_vacant(tmp_path, monkeypatch):
    assert write_and_crash(tmp_path, NEW, 1, monkeypatch)
    assert is_vacant(tmp_path)
    (tmp_path / ".hidden").touch()
    assert not is_vacant(tmp_path)


@pytest.mark.parametrize("moment", range(9))
def test_a_removal_is_part_of_the_commit(moment, tmp_path, monkeypatch):
    write_together(tmp_path, OLD)
    assert write_and_crash(tmp_path, NEW | {"b": None}, moment, monkeypatch)
    assert current(tmp_path, "b").exists() == (current(tmp_path, "a").read_bytes() == OLD["a"]) == (moment < 5)


def test_one_thread_at_a_time_holds_a_folder_and_the_lock_leaves_nothing(tmp_path):
    inside, most = [], []

    def hold(_):
        with locked(tmp_path / "new"), locked(tmp_path / "new"):
            inside.append(1)
            time.sleep(0.002)
            most.append(len(inside))
            inside.pop()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(hold, range(120)))
    assert most == [1] * 120 and not list(tmp_path.rglob(".*"))


def test_a_path_of_any_system_is_no_hub_id():
    assert all(map(is_path, ["/data/clip", r"C:\models\clip", "C:/clip", r"photos\may", r"\\server\share\clip"]))
    assert not is_path("lab/clip")
