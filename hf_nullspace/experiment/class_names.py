"""From the labels of a dataset's copy to a benchmark's class names and ids."""

import re
from collections.abc import Mapping, Sequence

from datasets import Dataset

from hf_nullspace.backbones.text import class_prompt
from hf_nullspace.errors import require, unknown


def are_wordnet_ids(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"n\d{8}", name) for name in names)


def benchmark_names(
    labels: Sequence[str],
    renames: Mapping[str, str],
    wordnet_names: Sequence[str] | None,
    clean: bool,
) -> dict[str, str]:
    """Each label's class name, in the order of the class ids.

    An id is the label's index. But if the labels, once renamed, are as many WordNet ids as there are `wordnet_names`,
    it is the rank of the WordNet id, and the name is the one of that rank.
    """
    names = {label: renames.get(label, label) for label in labels}
    if wordnet_names and len(wordnet_names) == len(names) and are_wordnet_ids([*names.values()]):
        require(len(set(names.values())) == len(names), "rename_classes gives two classes one WordNet id.")
        return dict(zip(sorted(names, key=names.__getitem__), wordnet_names, strict=True))
    return {label: class_prompt("{}", name) if clean else name for label, name in names.items()}


def names_in_column(split: Dataset, label_column: str, name_column: str) -> dict[str, str]:
    """The name that goes with each label, row by row."""
    if name_column not in split.features:
        raise unknown("name_column", name_column, split.features)
    spell = getattr(split.features[label_column], "int2str", str)
    pairs = split.with_format("arrow", columns=[label_column, name_column])[:]
    distinct = set(zip(pairs[label_column].to_pylist(), pairs[name_column].to_pylist(), strict=True))
    names = {spell(label): str(name) for label, name in distinct}
    require(len(names) == len(distinct), f"A label of {label_column!r} has several names in {name_column!r}.")
    return names
