"""Uploading a model. No local path or undo copy leaves the machine, and no stored image unless that is asked for."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError

from hf_nullspace.classifier.state import ModelState
from hf_nullspace.classifier.storage import write_model
from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.models.checkpoint import BUNDLED_BASE, Checkpoint, load_verified
from hf_nullspace.runtime.network import NETWORK_ERRORS, hub_or_cache

logger = logging.getLogger(__name__)


def prepare_repo(repo_id: str, base: Checkpoint, private: bool, include_base: bool, token: str | None) -> str:
    """Create the repository, or check that the existing one shows no more than was asked. Returns its full id."""
    require(
        private or include_base or not _is_bundled(base),
        "The base model is not a Hub repository, so it would be published along with this model. Allow that with "
        "include_base, or name its Hub id with base_model.",
    )
    api = HfApi(token=token)
    with _uploading(repo_id):
        try:
            return api.create_repo(repo_id, private=private).repo_id
        except HfHubHTTPError as error:
            if error.response.status_code != HTTPStatus.CONFLICT:
                raise
        # The Hub ignores `private` for a repository that exists.
        repo_id = repo_id if "/" in repo_id else f"{api.whoami()['name']}/{repo_id}"
        is_public = api.model_info(repo_id, revision="main").private is False
    require(not (private and is_public), f"{repo_id} exists and is public. Ask for a public upload, or use another id.")
    return repo_id


def push_model(
    state: ModelState,
    repo_id: str,
    private: bool = True,
    include_base: bool = False,
    token: str | None = None,
    include_images: bool = False,
) -> str:
    """Upload the model and its card in one commit, and return the commit's URL."""
    base = state.manifest.base_model
    repo_id = prepare_repo(repo_id, base, private, include_base, token)
    if state.manifest.stored_images and not include_images:
        logger.warning(
            "The stored images stay here, so the upload can predict but not learn. include_images sends them."
        )
        state = state.without_images()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        uploaded = Checkpoint(BUNDLED_BASE, None, base.model_type) if _is_bundled(base) else base
        write_model(folder, replace(state, manifest=replace(state.manifest, base_model=uploaded)), repo_id)
        if _is_bundled(base):
            logger.warning("The base model is not a Hub repository, so it is uploaded too, under %s/.", BUNDLED_BASE)
            # Saved anew, so that nothing else in its folder goes along.
            parts = [load_verified(base, base, state.manifest.base_fingerprint), base.load_image_processor()]
            for part in [*parts, *([base.load_tokenizer()] if base.has_text else [])]:
                part.save_pretrained(folder / BUNDLED_BASE)
        message = f"Upload a classifier of {len(state.manifest.classes)} classes"
        with _uploading(repo_id):
            return (
                HfApi(token=token).upload_folder(repo_id=repo_id, folder_path=folder, commit_message=message).commit_url
            )


def _is_bundled(base: Checkpoint) -> bool:
    return not (base.hub_id or base.is_conv)


@contextmanager
def _uploading(repo_id: str) -> Iterator[None]:
    try:
        with hub_or_cache():
            yield
    except (*NETWORK_ERRORS, ValueError) as error:
        advice = "Check the id, the network, and that `hf auth login` has a token that may write there."
        raise UsageError(f"Cannot upload to {repo_id!r}: {first_line(error)}\n{advice}") from error
