"""Where a model is kept: a folder, which is written all at once, or a repository on the Hub."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub import HfApi

from hf_nullspace.classifier.model_files import ADAPTER, CARD, FILES, MANIFEST, MEMORY, decode_state, encode_state
from hf_nullspace.classifier.state import Manifest, ModelState
from hf_nullspace.errors import UsageError, require
from hf_nullspace.files import current, is_local, is_path, is_vacant, locked, write_together
from hf_nullspace.models.checkpoint import BUNDLED_BASE, loading

_UNDO = "undo"


def holds_model(folder: Path) -> bool:
    return current(folder, MANIFEST).is_file()


def require_model(folder: Path) -> None:
    require(holds_model(folder), f"{folder} is not a saved model: there is no {folder / MANIFEST}.")


def require_model_or_vacant(folder: Path) -> None:
    require(
        is_vacant(folder) or holds_model(folder),
        f"{folder} is neither empty nor a saved model. Choose another folder; nothing in this one was touched.",
    )


def write_model(folder: Path, state: ModelState, location: str = ".", replacing: Manifest | None = None) -> None:
    """Save the state, and keep the model that it replaces in `undo/`.

    Args:
        location: Where the card's example loads the model from.
        replacing: The manifest that the caller last saw in this folder. If another is there now, nothing is saved.
    """
    require_model_or_vacant(folder)
    files = encode_state(state, location)
    with locked(folder):
        before = _contents(folder)
        require(
            not (replacing and MANIFEST in before) or _open_folder(folder).manifest == replacing,
            f"The model in {folder} has changed since this classifier read or saved it, and saving would lose that "
            "change. Save to another folder, or load the model and learn again.",
        )
        require(
            MANIFEST not in before or (ADAPTER in before) == (ADAPTER in files),
            f"{folder} holds a model on another kind of backbone, whose files would mix with these. "
            "Choose another folder.",
        )
        before = {name: content for name, content in before.items() if name in files}
        if before != files:  # saving the same model again must not use up the undo
            write_together(folder, files | {f"{_UNDO}/{name}": content for name, content in before.items()})


def undo_last_change(folder: str | os.PathLike[str]) -> ModelState:
    """Put back the model that the last save replaced, and return it. One change can be undone."""
    folder = Path(folder).expanduser()
    require_model(folder)
    with locked(folder):
        require(not (folder / _UNDO).is_symlink(), f"{folder / _UNDO} is a link. Remove it.")
        earlier = _contents(folder, f"{_UNDO}/")
        differs = not earlier.items() <= _contents(folder).items()
        require(MANIFEST in earlier and differs, f"{folder} has no earlier state to go back to.")
        state = _read(folder, f"{_UNDO}/")
        write_together(folder, earlier)
        for name in earlier:
            (folder / _UNDO / name).unlink()
        with suppress(OSError):  # it has files of the user's
            (folder / _UNDO).rmdir()
    return state


def open_model(source: str | os.PathLike[str], revision: str | None = None) -> ModelState:
    """Read a model from a folder or from the Hub. From the Hub, its memory is fetched only when it is needed."""
    return _open_folder(Path(source).expanduser()) if is_folder(source) else _open_repository(str(source), revision)


def is_folder(source: str | os.PathLike[str]) -> bool:
    return is_local(source) or "/" not in str(source)


def _open_folder(folder: Path) -> ModelState:
    require_model(folder)
    place = {"name_or_path": str(folder.resolve() / BUNDLED_BASE)}
    # Readers take no lock, which `learn` may hold for hours. So a save can land between two files.
    for _ in range(2):
        with suppress(UsageError, FileNotFoundError):
            return _with_bundled_base(_read(folder), place)
        time.sleep(0.05)
    return _with_bundled_base(_read(folder), place)


def _read(folder: Path, prefix: str = "") -> ModelState:
    state = decode_state(lambda name: current(folder, prefix + name), str(folder / prefix))
    if current(folder, prefix + MEMORY).exists():
        state.memory()  # now, while the folder is sure to hold this version
    return state


def _open_repository(repo_id: str, revision: str | None) -> ModelState:
    with loading(repo_id):
        commit = HfApi().resolve_revision(repo_id, revision=revision).resolved

    def download(name: str) -> Path:
        with loading(repo_id):
            return Path(HfApi().hf_hub_download(repo_id, name, revision=commit))

    state = decode_state(download, repo_id)
    base = state.manifest.base_model
    require(
        base.is_conv or not is_path(base.name_or_path),
        f"{repo_id} names a folder of this machine as its base model. Its owner should upload it with `push`.",
    )
    return _with_bundled_base(state, {"name_or_path": repo_id, "revision": commit, "subfolder": BUNDLED_BASE})


def _with_bundled_base(state: ModelState, place: dict[str, str]) -> ModelState:
    base = state.manifest.base_model
    if base.name_or_path != BUNDLED_BASE:
        return state
    return replace(state, manifest=replace(state.manifest, base_model=replace(base, **place)))


def _contents(folder: Path, prefix: str = "") -> dict[str, bytes]:
    paths = {name: current(folder, prefix + name) for name in FILES}
    if paths[CARD].is_symlink():  # nothing checks a card, so it could bring any file into `undo/`
        del paths[CARD]
    return {name: path.read_bytes() for name, path in paths.items() if path.is_file()}
