"""From embeddings to scores, and what a task trains in order to get there. A head knows no rule."""

from hf_nullspace.heads.base import Head
from hf_nullspace.registry import HEADS, load_part


def head_class(name: str) -> type[Head]:
    return load_part(HEADS[name].path, "heads")
