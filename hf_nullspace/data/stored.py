"""The examples that a replay method keeps in its memory, as pixels or as embeddings, with their class ids."""

from collections.abc import Mapping

from torch import Tensor

IMAGES, LABELS = "/images", "/labels"


def count_stored(memory: Mapping[str, Tensor]) -> int:
    return len(memory.get(LABELS, ()))


def without_label(memory: dict[str, Tensor], class_id: int) -> dict[str, Tensor]:
    """Later ids move down by one."""
    if not count_stored(memory):
        return memory
    labels_N = memory[LABELS]
    kept_N = labels_N != class_id
    return memory | {IMAGES: memory[IMAGES][kept_N], LABELS: (labels_N - (labels_N > class_id).long())[kept_N]}
