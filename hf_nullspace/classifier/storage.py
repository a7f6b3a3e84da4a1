"""Where a model is kept: a folder, which is written all at once, or a repository on the Hub."""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import EntryNotFoundError
from pydantic import TypeAdapter

from hf_nullspace.backbones.checkpoint import BUNDLED_BASE, loading
from hf_nullspace.classifier.history import History
from hf_nullspace.classifier.model_files import (
    CARD,
    FILES,
    LEARNED_IMAGES,
    MANIFEST,
    MEMORY,
    decode_state,
    encode_state,
)
from hf_nullspace.classifier.notes import Notes
from hf_nullspace.classifier.state import ModelState
from hf_nullspace.errors import UsageError, require
from hf_nullspace.files import current, is_local, is_vacant, json_bytes, locked, modes_of, write_together
from hf_nullspace.runtime.network import resolve_commit

_UNDO, _LINEAGE = "undo", "lineage.json"
LOCAL_FILES = (_LINEAGE, LEARNED_IMAGES)
"""Files of a model folder that no push sends."""
OWN_FILES = (*FILES, *LOCAL_FILES)

# With no config of its own, transformers would load the base model under a random head. It quotes this in its error.
_NO_PIPELINE = {
    "model_type": "hf-nullspace classifier: load it with ContinualClassifier, or for transformers and its pipelines "
    "make a stand-alone model with the command: hf-nullspace export MODEL DIR"
}


def holds_model(folder: Path) -> bool:
    return current(folder, MANIFEST).is_file()


def require_model(folder: Path) -> None:
    require(holds_model(folder), f"{folder} is not a saved model: there is no {folder / MANIFEST}.")


def require_model_or_vacant(folder: Path) -> None:
    require(
        is_vacant(folder) or holds_model(folder),
        f"{folder} is neither empty nor a saved model. Choose another folder; nothing in this one was touched.",
    )


def model_files(state: ModelState, location: str = ".") -> dict[str, bytes]:
    """The files by name, with a card that has no notes. `location` is where its example loads the model from."""
    return {"config.json": json_bytes(_NO_PIPELINE)} | encode_state(state, location)


def version_of(manifest_file: bytes) -> str:
    """A digest of what a model has learned, which is the same for its folder and for its upload."""
    try:
        values = json.loads(manifest_file)
        tensors = {name: digest for name, digest in values["sha256"].items() if name not in (MEMORY, *LOCAL_FILES)}
        manifest_file = json.dumps([values["classes"], values["tasks"], tensors], sort_keys=True).encode()
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        pass  # a damaged one is like no other
    return hashlib.sha256(manifest_file).hexdigest()[:16]


def write_model(folder: Path, state: ModelState, overwrite: bool = False) -> None:
    """Save the state, and keep the model that it replaces in `undo/`.

    Args:
        overwrite: Replace even a model that this state does not come from.
    """
    require_model_or_vacant(folder)
    history, files = state.history, model_files(state)
    with locked(folder):
        before = _contents(folder)
        if MANIFEST in before and not overwrite:
            seen, advice = history.folders.get(folder.resolve()), "Save to another folder, or pass overwrite=True."
            require(
                seen, f"{folder} holds a model that this classifier did not load, and saving would erase it. {advice}"
            )
            require(
                _open_folder(folder).manifest == seen,
                f"The model in {folder} has changed since this classifier read or saved it, and saving would lose that "
                f"change. Load the model and learn again. {advice}",
            )
            history.known |= _lineage(folder)  # a push by another process may have added to it
        files[CARD] = Notes.of(read_card(current(folder, CARD)) or history.card()).around(files[CARD])
        history.known.add(version_of(files[MANIFEST]))
        files[_LINEAGE] = json_bytes(sorted(history.known))

        changes: dict[str, bytes | None] = {name: data for name, data in files.items() if data != before.get(name)}
        stale = _stale(before, files)
        if stale or changes.keys() - {CARD, _LINEAGE}:  # saving the same model again must not use up the undo
            kept = {name: data for name, data in before.items() if name in files or name in stale}
            changes |= stale | _emptied_undo(folder) | {f"{_UNDO}/{name}": data for name, data in kept.items()}
        if changes:
            modes = {f"{_UNDO}/{name}": mode for name, mode in modes_of(folder, before).items()}
            write_together(folder, changes, modes)
    _note_folder(state, folder)


def record_push(history: History, version: str, digests: set[str]) -> None:
    """Let the folders that hold this version know what was pushed, so that they may replace it, even after an undo."""
    history.known |= digests
    for folder in filter(holds_model, history.folders):
        # A folder that cannot be written to cannot change either.
        with suppress(UsageError, OSError), locked(folder):
            if version_of(model_files(_open_folder(folder))[MANIFEST]) == version:
                prefixes = [prefix for prefix in ("", f"{_UNDO}/") if current(folder, prefix + MANIFEST).is_file()]
                lineages = {prefix + _LINEAGE: _lineage(folder, prefix) | digests for prefix in prefixes}
                write_together(folder, {name: json_bytes(sorted(known)) for name, known in lineages.items()})


def known_versions(folder: Path) -> set[str]:
    """The digests of the model in a folder, if there is one, and of all that it comes from."""
    manifest = current(folder, MANIFEST)
    return {version_of(manifest.read_bytes())} | _lineage(folder) if manifest.is_file() else set()


def undo_last_change(folder: str | os.PathLike[str]) -> ModelState:
    """Put back the model that the last save replaced, and return it. One change can be undone."""
    folder = Path(folder).expanduser()
    require_model(folder)
    with locked(folder):
        require(not (folder / _UNDO).is_symlink(), f"{folder / _UNDO} is a link. Remove it.")
        earlier, now = _contents(folder, f"{_UNDO}/"), _contents(folder)
        differs = not earlier.items() <= now.items()
        require(MANIFEST in earlier and differs, f"{folder} has no earlier state to go back to.")
        state = _read(folder, f"{_UNDO}/")
        # The notes are the owner's work, and no part of the change.
        earlier[CARD] = Notes.of(read_card(current(folder, CARD))).around(model_files(state)[CARD])
        modes = {name.removeprefix(f"{_UNDO}/"): mode for name, mode in modes_of(folder, _emptied_undo(folder)).items()}
        changes = {_LINEAGE: None} | _stale(now, earlier) | earlier | _emptied_undo(folder)
        write_together(folder, changes, modes | modes_of(folder, now))
        with suppress(OSError):  # it has files of the user's
            (folder / _UNDO).rmdir()
    return state


def open_model(source: str | os.PathLike[str], revision: str | None = None) -> ModelState:
    """Read a model from a folder or from the Hub. From the Hub, its memory is fetched only when it is needed."""
    return _open_folder(Path(source).expanduser()) if is_folder(source) else _open_repository(str(source), revision)


def is_folder(source: str | os.PathLike[str]) -> bool:
    return is_local(source) or "/" not in str(source)


def read_card(path: Path) -> str:
    """Nothing checks a card, so a link could bring any file into a save or a push. It counts as no card."""
    return path.read_text("utf-8-sig", "surrogateescape") if path.is_file() and not path.is_symlink() else ""


def _open_folder(folder: Path) -> ModelState:
    require_model(folder)
    known = known_versions(folder)  # first, so that it is never newer than the state
    state = _read_settled(folder)
    state = _with_bundled_base(state, {"name_or_path": str(folder.resolve() / BUNDLED_BASE)})
    state.history.known |= known
    _note_folder(state, folder)
    return state


def _note_folder(state: ModelState, folder: Path) -> None:
    folder = folder.resolve()
    card = read_card(current(folder, CARD))
    state.history.folders[folder] = state.manifest
    state.history.card = lambda: read_card(current(folder, CARD)) or card


def _read_settled(folder: Path) -> ModelState:
    """Readers take no lock, which `learn` may hold for hours. So a save can land between two files."""
    for _ in range(2):
        with suppress(UsageError, FileNotFoundError):
            return _read(folder)
        time.sleep(0.05)
    return _read(folder)


def _read(folder: Path, prefix: str = "") -> ModelState:
    state = decode_state(lambda name: current(folder, prefix + name), str(folder / prefix))
    if current(folder, prefix + MEMORY).exists():
        state.memory()  # now, while the folder is sure to hold this version
    state.learned_images()
    return state


def _open_repository(repo_id: str, revision: str | None) -> ModelState:
    with loading(repo_id):
        commit = resolve_commit(repo_id, revision)

    def download(name: str) -> Path:
        with loading(repo_id):
            return Path(HfApi().hf_hub_download(repo_id, name, revision=commit))

    def card() -> str:
        with loading(repo_id), suppress(EntryNotFoundError):
            text = read_card(Path(HfApi().hf_hub_download(repo_id, CARD, revision=commit)).resolve())
            state.history.known.add(Notes.of(text).digest)
            return text
        return ""

    state = decode_state(download, repo_id)
    state.history.known.add(version_of(download(MANIFEST).read_bytes()))
    state.history.card = card
    base = state.manifest.base_model
    require(
        not base.is_folder,
        f"{repo_id} names a folder of this machine as its base model. Its owner should upload it with `push`.",
    )
    return _with_bundled_base(state, {"name_or_path": repo_id, "revision": commit, "subfolder": BUNDLED_BASE})


def _with_bundled_base(state: ModelState, place: dict[str, str]) -> ModelState:
    base = state.manifest.base_model
    if base.name_or_path != BUNDLED_BASE:
        return state
    return replace(state, manifest=replace(state.manifest, base_model=replace(base, **place)))


def _contents(folder: Path, prefix: str = "") -> dict[str, bytes]:
    """Loading checks the other files. A link in place of these could bring any file into `undo/`."""
    paths = {name: current(folder, prefix + name) for name in OWN_FILES}
    links = [name for name in (CARD, *LOCAL_FILES) if paths[name].is_symlink()]
    return {name: path.read_bytes() for name, path in paths.items() if path.is_file() and name not in links}


def _stale(old: Mapping[str, bytes], new: Mapping[str, bytes]) -> dict[str, None]:
    """The files that go when one model replaces another.

    Unless a tensor file goes, the models are of one kind, and a file that neither has of its own is the user's.
    """
    names = old.keys() - new.keys()
    other_kind = any(name.endswith(".safetensors") for name in names - {LEARNED_IMAGES})
    return dict.fromkeys(names if other_kind else names & {LEARNED_IMAGES})


def _emptied_undo(folder: Path) -> dict[str, None]:
    return {f"{_UNDO}/{name}": None for name in OWN_FILES if current(folder, f"{_UNDO}/{name}").is_file()}


def _lineage(folder: Path, prefix: str = "") -> set[str]:
    """Without this file a model is whole. It only cannot show that it comes from an earlier upload."""
    try:
        return TypeAdapter(set[str]).validate_json(current(folder, prefix + _LINEAGE).read_bytes())
    except FileNotFoundError, ValueError:
        return set()
