"""A frozen model's outputs on disk, by the content of their inputs, so that runs, methods and seeds share them."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

import torch
from huggingface_hub import cached_assets_path
from torch import Tensor

from hf_nullspace.data.fitting import chunks
from hf_nullspace.errors import UsageError


class FeatureCache:
    """One SQLite file, which several processes can share, and which a crash leaves whole.

    Args:
        conditions: Everything but the input that affects an output, as JSON values. Each set has its own file.
    """

    def __init__(self, conditions: Mapping[str, Any]) -> None:
        name = hashlib.sha256(json.dumps(conditions, sort_keys=True).encode()).hexdigest()[:32]
        self.path = cached_assets_path("hf_nullspace", subfolder="features") / f"{name}.sqlite"

    def rows[T](
        self, inputs: Iterable[T], key: Callable[[T], bytes], compute: Callable[[list[T]], Tensor]
    ) -> Iterator[Tensor]:
        """The float32 outputs, a chunk of inputs at a time. `compute` gets only those that are new."""
        try:
            with closing(sqlite3.connect(self.path, timeout=600)) as database:
                database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)")
                for chunk in chunks(inputs):
                    keys = [hashlib.sha256(key(item)).digest() for item in chunk]
                    query = f"SELECT key, value FROM features WHERE key IN ({','.join('?' * len(keys))})"
                    found = dict(database.execute(query, keys).fetchall())
                    if missing := {name: item for name, item in zip(keys, chunk, strict=True) if name not in found}:
                        new = dict(zip(missing, map(bytes, compute([*missing.values()]).cpu().numpy()), strict=True))
                        with database:
                            database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", new.items())
                        found |= new
                    content = bytearray().join(found[name] for name in keys)
                    yield torch.frombuffer(content, dtype=torch.float32).view(len(keys), -1)
        except sqlite3.Error as error:
            raise UsageError(f"Cannot use {self.path}: {error}. Delete it, or set feature_cache to false.") from error
