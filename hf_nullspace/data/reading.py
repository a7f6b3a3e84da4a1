"""What the reader of labelled images is told, and what each layout hands back to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from datasets import Dataset, Features, Image, Value

from hf_nullspace.errors import UsageError, require


@dataclass(frozen=True)
class Reading:
    """The settings that settle what the data leaves open. docs/data.md describes each."""

    image_column: str | None = None
    label_column: str | None = None
    class_folders: str | None = None
    no_label: str | list[str] | None = None
    split: str | None = None

    def __post_init__(self) -> None:
        chosen = self.class_folders
        require(chosen in (None, "top", "innermost"), f"class_folders={chosen!r} must be top or innermost.")


class Unlabelled(UsageError):
    """Images with no labels at all, as in a competition's test split. Another split may do in their place."""


class Part(NamedTuple):
    """One split, once it is read."""

    dataset: Dataset
    layout: str
    notes: Sequence[str] = ()
    skipped: Sequence[str] = ()
    """The paths of the files that play no part."""


@dataclass
class Layout:
    splits: dict[str, Callable[[], Part]]
    """A split is read only when it is asked for."""
    has_splits: bool = True
    """False if the one split is `train` only for want of a name."""
    features: Features | None = None
    """The columns, where they are known before a download."""
    wrappers: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


def files_dataset(labels: dict[str, str], image_column: str = "image", label_column: str = "label") -> Dataset:
    """A dataset from the label of each path."""
    # Python stands in for undecodable bytes with surrogates, which no table or JSON file can hold.
    foreign = next((path for path in labels if path.encode(errors="replace").decode() != path), None)
    require(not foreign, f"The name {foreign!a} is not UTF-8. Rename it, and any like it.")
    features = Features({image_column: Image(), label_column: Value("string")})
    return Dataset.from_dict({image_column: list(labels), label_column: list(labels.values())}, features)
