"""Which names are those of splits, and what each split is for."""

import re
from collections.abc import Collection, Iterable

from hf_nullspace.data.names import words

# Splits to test on are in order of preference.
_ROLES = {
    "train": "train training trainval",
    "test": "test testing",
    "validation": "validation valid val dev eval evaluation validate holdout",
    "other": "pred predict prediction predictions inference extra unlabeled unlabelled",
}
_WORDS = {word: role for role, names in _ROLES.items() for word in names.split()}
_FILLER = r"(?:\d+|sets?|data|datasets?|images?|imgs?|split|folder|files?|labels?|annotations?|list|metadata)"
_SPLIT_WORD = re.compile(rf"({'|'.join(_WORDS)}){_FILLER}*")


def split_roles(names: Iterable[str]) -> dict[str, str]:
    """The role of each of these siblings that is named as a split.

    `Training Set` is one by itself. `seg_train` is one only with `seg_test`, so `test tube` is none.
    """
    parsed = {name: found for name in names if (found := _parse(name))}
    paired = {rest for role, rest in parsed.values() if role == "train"}
    paired &= {rest for role, rest in parsed.values() if role != "train"}
    return {name: role for name, (role, rest) in parsed.items() if not rest or rest in paired}


def split_role(name: str) -> str | None:
    return split_roles([name]).get(name)


def splits_for(names: Collection[str], *roles: str) -> list[str]:
    """Of names that are known to be splits, those with these roles, the most usual first."""
    order = list(_WORDS)
    ranks = {
        name: (
            bool(found[1]),
            roles.index(found[0]),
            order.index(name.lower()) if name.lower() in order else len(order),
        )
        for name in names
        if (found := _parse(name)) and found[0] in roles
    }
    return sorted(ranks, key=ranks.__getitem__)


def find_split(wanted: str, names: Collection[str]) -> str | None:
    """The split of this name in any case, or else the only one of its role: `valid` finds `Val`."""
    same = [name for name in names if name == wanted] or [name for name in names if name.lower() == wanted.lower()]
    role = _WORDS.get(wanted.lower(), "other")
    same = same or (splits_for(names, role) if role != "other" else [])
    return same[0] if len(same) == 1 else None


def _parse(name: str) -> tuple[str, tuple[str, ...]] | None:
    """The role, and the words that say something else."""
    kept = [word for word in words(name) if not re.fullmatch(_FILLER, word)]
    for index, word in reversed(list(enumerate(kept))):
        if match := _SPLIT_WORD.fullmatch(word):
            return _WORDS[match[1]], (*kept[:index], *kept[index + 1 :])
    return None
