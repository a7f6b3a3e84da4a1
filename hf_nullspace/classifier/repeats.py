"""Reading a task's images, less those that the model has learned or that the task has twice."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hf_nullspace.backbones.images import Images
from hf_nullspace.classifier.state import ModelState
from hf_nullspace.classifier.task_data import TaskData
from hf_nullspace.data.images import describe


@dataclass
class Repeats:
    learned: int = 0
    """Images that the model had learned."""
    copies: int = 0
    """Further copies of the task's own images."""
    conflicts: list[dict[str, str]] = field(default_factory=list)
    """Those of either kind whose `label` is not what the `image` was `learned_as`."""


@dataclass(frozen=True)
class NewImages:
    data: TaskData
    images: Images
    rows: Tensor
    """Their places in the task as it was given."""
    pixels_N: Tensor
    """Their digests."""
    repeats: Repeats


def new_images(data: TaskData, state: ModelState, read: Callable[[TaskData], Images], skip: bool) -> NewImages:
    """Without `skip`, as in a benchmark, every image stays."""
    repeats, rows = Repeats(), torch.arange(len(data.labels))
    files_N = torch.from_numpy(data.digests)
    if not skip:
        return NewImages(data, read(data), rows, files_N, repeats)
    learned, classes = state.learned_images(), state.manifest.classes
    names, labels = data.names_in(classes), data.labels.tolist()

    def fresh(rows: Tensor, digests: Tensor, learned_digests: Tensor, within: bool) -> Tensor:
        seen_N = torch.isin(learned_digests, digests)
        old = dict(zip(learned_digests[seen_N].tolist(), learned.classes_N[seen_N].tolist(), strict=True))
        own: dict[int, str] = {}
        kept = []
        for place, (row, digest) in enumerate(zip(rows.tolist(), digests.tolist(), strict=True)):
            label, first = names[labels[row]], classes[old[digest]] if digest in old else own.get(digest)
            if first is None:
                kept.append(place)
                own |= {digest: label} if within else {}
                continue
            repeats.learned, repeats.copies = repeats.learned + (digest in old), repeats.copies + (digest not in old)
            if first != label:
                repeats.conflicts.append(
                    {"image": describe(data.images[row], row), "label": label, "learned_as": first}
                )
        return torch.tensor(kept, dtype=torch.long)

    rows = fresh(rows, files_N, learned.files_N, within=False)  # these need not even be decoded
    images, pixels_N = read(data.only(rows.numpy())), rows
    if len(rows):
        images.load()
        pixels_N = images.digests()
        kept = fresh(rows, pixels_N, learned.pixels_N, within=True)
        rows, pixels_N = rows[kept], pixels_N[kept]
        images.keep(kept)
    return NewImages(data.only(rows.numpy()), images, rows, pixels_N, repeats)
