"""Uploading a model. It replaces no work that it does not come from, and nothing private goes with it."""

import json
import logging
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError

from hf_nullspace.backbones.checkpoint import BUNDLED_BASE, Checkpoint, load_verified
from hf_nullspace.backbones.text import class_prompt
from hf_nullspace.classifier.card import public_dataset
from hf_nullspace.classifier.learned_images import LearnedImages
from hf_nullspace.classifier.model_files import CARD, MANIFEST
from hf_nullspace.classifier.notes import Notes
from hf_nullspace.classifier.state import ModelState
from hf_nullspace.classifier.storage import (
    LOCAL_FILES,
    OWN_FILES,
    known_versions,
    model_files,
    read_card,
    record_push,
    version_of,
)
from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.files import json_bytes
from hf_nullspace.runtime.network import NETWORK_ERRORS, hub_or_cache

logger = logging.getLogger(__name__)

_ADAPTER_CONFIG = "adapter_config.json"
_OF_A_NEW_REPOSITORY = (".gitattributes", CARD, "LICENSE", "LICENSE.md", "LICENSE.txt")
_TO_FORCE = "To replace it all the same, use `push --force`, or force=True in Python."
_STALE = (
    "{} holds a model that this one does not come from: it has changed since this copy was made, or it is another "
    "model. A push would lose it. Use another id, or start from that model with `learn --from`. " + _TO_FORCE
)


@dataclass(frozen=True)
class _Repository:
    """A repository as it was at one commit."""

    api: HfApi
    id: str
    commit: str | None
    files: list[str]

    @classmethod
    def create(
        cls, repo_id: str, base: Checkpoint, private: bool, include_base: bool, token: str | None
    ) -> _Repository:
        """Or check that the existing one is as private or public as was asked: the Hub leaves it as it is."""
        require(
            private or include_base or not base.is_bundled,
            "The base model is not a Hub repository, so it would be published along with this model. Allow that with "
            "include_base, or name its Hub id with base_model.",
        )
        api = HfApi(token=token)
        with _uploading(repo_id):
            try:
                repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
            except HfHubHTTPError as error:
                if "/" in repo_id or error.response.status_code != HTTPStatus.FORBIDDEN:
                    raise
                repo_id = f"{api.whoami()['name']}/{repo_id}"  # the token may still write there
            info = api.model_info(repo_id, revision="main")
        require(
            not private or info.private is not False,
            f"{repo_id} exists and is public. Ask for a public upload, or use another id.",
        )
        require(
            private or not info.private,
            f"{repo_id} exists and is private. Making it public would show all its earlier commits too, so do that in "
            "its settings on the Hub, or use another id.",
        )
        return cls(api, repo_id, info.sha, [file.rfilename for file in info.siblings or []])

    def require_replaceable(self, known: Container[str]) -> None:
        if MANIFEST in self.files:
            require(version_of(self._download(MANIFEST).read_bytes()) in known, _STALE.format(self.id))
        else:
            others = [name for name in self.files if name not in _OF_A_NEW_REPOSITORY]
            require(not others, f"{self.id} holds other work, such as {others[:3]}. Use another id. {_TO_FORCE}")

    def notes(self) -> Notes:
        return Notes.of(read_card(self._download(CARD))) if CARD in self.files else Notes()

    def _download(self, name: str) -> Path:
        with _uploading(self.id):
            return Path(self.api.hf_hub_download(self.id, name, revision=self.commit)).resolve()


def prepare_repo(repo_id: str, base: Checkpoint, private: bool, token: str | None, folder: Path) -> str:
    """Check, before long work, that the model that will be in `folder` can be pushed. Returns the full id."""
    repository = _Repository.create(repo_id, base, private, False, token)
    repository.require_replaceable(known_versions(folder))
    return repository.id


def push_model(
    state: ModelState,
    repo_id: str,
    private: bool = True,
    include_base: bool = False,
    token: str | None = None,
    include_images: bool = False,
    force: bool = False,
) -> str:
    """Upload the model and its card in one commit, and return the commit's URL."""
    history, own_notes = state.history, Notes.of(state.history.card())
    repository = _Repository.create(repo_id, state.manifest.base_model, private, include_base, token)
    files = _public_files(state, repository.id, include_images)
    version, notes = version_of(files[MANIFEST]), own_notes
    if not force:
        repository.require_replaceable(history.known | {version})
        notes = _newest(own_notes, repository, history.known)
    files[CARD] = notes.around(files[CARD])

    with TemporaryDirectory() as scratch:
        sources = files | _bundled_base(state, Path(scratch))
        stale = [name for name in repository.files if name in OWN_FILES or name.startswith(f"{BUNDLED_BASE}/")]
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(name) for name in stale if name not in sources),
            *(CommitOperationAdd(name, source) for name, source in sources.items()),
        ]
        with _uploading(repository.id):
            commit = repository.api.create_commit(
                repository.id,
                operations,
                commit_message=f"Upload a classifier of {len(state.manifest.classes)} classes",
                parent_commit=repository.commit,  # so that nothing can land between the check and this
            )
    record_push(history, version, {version, own_notes.digest})
    return commit.commit_url


def _public_files(state: ModelState, repo_id: str, include_images: bool) -> dict[str, bytes]:
    """The model with no local path, no folder's name, no earlier name of a class and, unless asked for, no image."""
    if state.manifest.stored_images and not include_images:
        logger.warning(
            "The stored images stay here, so the upload can predict but not learn. include_images sends them."
        )
        state = state.without_images()
    manifest, base = state.manifest, state.manifest.base_model
    prompts = [class_prompt(manifest.model.prompt, name) for name in manifest.classes]
    for class_id, (old, new) in enumerate(zip(manifest.prompts, prompts, strict=True)):
        if old.endswith(f" {new}"):  # a number tells it from a prompt of the same tokens
            prompts[class_id] = f"{class_id} {new}"
    manifest = replace(
        manifest,
        base_model=Checkpoint(BUNDLED_BASE, None, base.model_type) if base.is_bundled else base,
        prompts=prompts,
        results=[replace(result, dataset=public_dataset(result.dataset)) for result in manifest.results],
        last_command="",
    )
    files = model_files(replace(state, manifest=manifest, learned_images=LearnedImages.empty), repo_id)
    if _ADAPTER_CONFIG in files:
        # Given a Hub id, `pipeline` reads the config of the base model that the adapter names, and puts a random head
        # on it. This leads it to the repository's own config, which says what to do.
        files[_ADAPTER_CONFIG] = json_bytes(
            json.loads(files[_ADAPTER_CONFIG]) | {"base_model_name_or_path": repo_id, "revision": None}
        )
    return {name: content for name, content in files.items() if name not in LOCAL_FILES}


def _newest(own: Notes, repository: _Repository, known: Container[str]) -> Notes:
    """The notes of whichever card has changed since the two were last the same."""
    theirs = repository.notes()
    if not theirs or theirs.digest in known:
        return own
    notes = theirs if own.digest in known else own.joined(theirs)
    if notes is None:
        raise UsageError(
            f"The notes in the card of {repository.id} and those in this model's {CARD} have both changed. "
            f"Copy the Hub's into this one. {_TO_FORCE}"
        )
    return notes


def _bundled_base(state: ModelState, folder: Path) -> dict[str, Path]:
    """The files of a base model that is not on the Hub, saved anew so that nothing else in its folder goes along."""
    base = state.manifest.base_model
    if base.is_bundled:
        logger.warning("The base model is not a Hub repository, so it is uploaded too, under %s/.", BUNDLED_BASE)
        parts = [load_verified(base, state.manifest.base_fingerprint), base.load_image_processor()]
        for part in [*parts, *([base.load_tokenizer()] if base.has_text else [])]:
            part.save_pretrained(folder / BUNDLED_BASE)
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


@contextmanager
def _uploading(repo_id: str) -> Iterator[None]:
    try:
        with hub_or_cache():
            yield
    except (*NETWORK_ERRORS, ValueError) as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code == HTTPStatus.PRECONDITION_FAILED:
            raise UsageError(f"{repo_id} has changed during this push, which wrote nothing. Push again.") from error
        advice = "Check the id, the network, and that `hf auth login` has a token that may write there."
        raise UsageError(f"Cannot upload to {repo_id!r}: {first_line(error)}\n{advice}") from error
