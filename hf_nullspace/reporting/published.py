"""The papers' figures, and whether a run follows the protocol behind one."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from hf_nullspace.config import decides
from hf_nullspace.recipe_files import load_recipe
from hf_nullspace.reporting.runs import SEEDS, Run, flat_settings
from hf_nullspace.settings import load_yaml

# A local copy of the data will do, so it is known by its sizes and not by these.
_WHERE_DATA_LIES = ("dataset_", "image_column", "label_column", "name_column", "train_split", "test_split")
_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")


class Published(NamedTuple):
    metrics: dict[str, float]
    note: str | None
    """Why the figure may not compare digit for digit."""


def published(run: Run) -> Published | None:
    """The figure of the shipped recipe, with the paper's changes to it, whose every deciding setting the run has."""
    for table in paper_tables():
        for method, changes, *figures in table["rows"]:
            name, changes = f"{table['benchmark']}/{method}", table.get("settings", {}) | changes
            if method == run.method and _follows(run, _recipe(name) | changes):
                return Published(dict(zip(table["metrics"], figures, strict=False)), table.get("note"))
    return None


def run_following(runs: Mapping[str, Run], recipe: str, changes: dict[str, Any]) -> str | None:
    """The name of the first run that has every deciding setting of a shipped recipe with these changes."""
    return next((name for name, run in runs.items() if _follows(run, _recipe(recipe) | changes)), None)


def _follows(run: Run, recipe: dict[str, Any]) -> bool:
    sizes = {
        "expected_classes": sum(map(len, run.tasks)),
        "expected_test_images": run.test_sizes and sum(run.test_sizes),
        "expected_train_images": run.history and sum(sum(r["images_per_class"].values()) for r in run.history),
    }
    if any(size and size != recipe.get(key, size) for key, size in sizes.items()):
        return False
    actual, wanted = flat_settings(run.config), flat_settings(run.defaults or {}) | recipe
    ignored = (*SEEDS, *_WHERE_DATA_LIES, *_BATCH, "model_revision")
    same = all(
        actual.get(key) == value for key, value in wanted.items() if decides(key) and not key.startswith(ignored)
    )
    return same and run.world_size * _batch(actual) == _batch(wanted)


def _batch(settings: dict[str, Any]) -> int:
    return (settings.get(_BATCH[0]) or 0) * settings.get(_BATCH[1], 1)


@cache
def paper_tables() -> list[dict[str, Any]]:
    return load_yaml(Path(__file__).with_suffix(".yaml").read_bytes())


@cache
def _recipe(name: str) -> dict[str, Any]:
    return flat_settings(load_recipe(name).values)
