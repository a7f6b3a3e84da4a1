"""Going on from the cache when the Hub does not answer."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from time import monotonic
from unittest.mock import patch

import httpx2
from huggingface_hub import constants, get_session
from huggingface_hub.errors import RevisionResolutionError

logger = logging.getLogger(__name__)

NETWORK_ERRORS = (OSError, httpx2.HTTPError, RevisionResolutionError)
_TIMEOUT_SECONDS = 10


@contextmanager
def hub_or_cache() -> Iterator[None]:
    """Put the libraries offline for this block if the Hub cannot be reached.

    Left to themselves they retry each optional file for 23 s, and wait without end for some answers.
    """
    online = constants.is_offline_mode() or _answers(int(monotonic() / 60))
    with nullcontext() if online else patch.object(constants, "HF_HUB_OFFLINE", True):
        yield


@lru_cache(1)
def _answers(minute: int) -> bool:
    try:
        get_session().head(constants.ENDPOINT, timeout=_TIMEOUT_SECONDS, follow_redirects=False)
    except httpx2.TransportError as error:
        logger.warning("The Hub does not answer (%s), so this goes on in offline mode.", error)
        return False
    return True
