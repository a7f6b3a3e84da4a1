"""`[RECIPE] --KEY VALUE ...`, for keys that only the recipe's reader knows."""

from collections.abc import Sequence
from typing import Any

from hf_nullspace.errors import UsageError, require


def parse_settings(words: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    """The recipe, if the first word is one, and the settings as text.

    A flag with no value is true, and one with several is a list. `--key=value` and `--a-key` work too.
    """
    recipe = words[0] if words and not words[0].startswith("--") else None
    flags: dict[str, list[str]] = {}
    values: list[str] | None = None
    for word in words[recipe is not None :]:
        if word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            key = key.replace("-", "_")
            require(key not in flags, f"--{key} is given twice.")
            values = flags[key] = [value] if equals else []
        elif values is None:
            raise UsageError(f"Expected --KEY VALUE after the recipe, not {word!r}.")
        else:
            values.append(word)
    return recipe, {key: (given if len(given) > 1 else given[0]) if given else True for key, given in flags.items()}
