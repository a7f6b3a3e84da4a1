"""Going on from the cache when the Hub does not answer, or answers that it has had too many requests."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from http import HTTPStatus
from time import monotonic

from huggingface_hub import HfApi, constants, get_session
from huggingface_hub.errors import HfHubHTTPError, RevisionResolutionError
from huggingface_hub.utils import build_hf_headers, httpx

logger = logging.getLogger(__name__)

NETWORK_ERRORS = (OSError, httpx.HTTPError, RevisionResolutionError)
_TIMEOUT_SECONDS = 10
# Without it, transformers asks a Space to convert a checkpoint that has only `.bin` weights, and fetches the result.
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"


@contextmanager
def hub_or_cache(model_id: str | None = None) -> Iterator[None]:
    """Put the libraries offline for this block if the Hub cannot be reached, or will not tell of this model for now.

    Left to themselves they retry each optional file for 23 s, and wait without end for some answers.
    """
    offline, conversion = constants.HF_HUB_OFFLINE, os.environ.get(_NO_CONVERSION)
    minute, paths = int(monotonic() / 60), ["", f"/api/models/{model_id}"] if model_id else [""]
    constants.HF_HUB_OFFLINE = offline or not all(_answers(constants.ENDPOINT + path, minute) for path in paths)
    os.environ.setdefault(_NO_CONVERSION, "1")
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = offline
        if conversion is None:
            os.environ.pop(_NO_CONVERSION, None)


def resolve_commit(model_id: str, revision: str | None) -> str:
    """The commit of a branch or tag. The client falls back to its cache by itself, but not at the Hub's rate limit."""
    try:
        return HfApi().resolve_revision(model_id, revision=revision).resolved
    except HfHubHTTPError as error:
        if error.response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
            raise
        logger.warning("The Hub has had too many requests, so this takes %s from the cache.", model_id)
        return HfApi().resolve_revision(model_id, revision=revision, local_files_only=True).resolved


@lru_cache(16)
def _answers(url: str, minute: int) -> bool:
    try:
        # With the token, since the rate limit is the account's.
        response = get_session().head(url, headers=build_hf_headers(), timeout=_TIMEOUT_SECONDS, follow_redirects=False)
    except httpx.TransportError as error:
        logger.warning("The Hub does not answer (%s), so this goes on in offline mode.", error)
        return False
    if limited := response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        logger.warning("The Hub has had too many requests (HTTP 429), so this goes on in offline mode.")
    return not limited
