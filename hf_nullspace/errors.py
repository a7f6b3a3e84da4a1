"""The error for mistakes that the user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """A bad setting, file or name. The command line prints its message and exits with status 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """An error for a name that is not among `known`, with the nearest one and, if they are few, all of them."""
    names = sorted(known)
    message = f"Unknown {kind} {name!r}."
    if nearest := get_close_matches(name, names, n=1):
        message += f" Did you mean {nearest[0]!r}?"
    if len(names) <= 20:
        message += f" Known: {', '.join(names) or 'none'}."
    return UsageError(message)


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in a message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
