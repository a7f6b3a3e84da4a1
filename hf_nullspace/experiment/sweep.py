"""From recipes, sweep files and a grid to the list of runs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from hf_nullspace.errors import require
from hf_nullspace.recipe_files import find_recipe, load_recipe, read_recipe_file, recipe_name
from hf_nullspace.reporting.runs import digest, spell
from hf_nullspace.settings import build

_MAX_RUNS = 100_000


@dataclass(frozen=True)
class Block:
    """Each of its recipes, with its settings and with every combination of its grid's values."""

    recipes: list[str]
    grid: dict[str, list[Any]] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SweepFile:
    runs: list[dict[str, Any]]
    """Blocks."""
    grid: dict[str, list[Any]] = field(default_factory=dict)
    """For all blocks."""
    description: str = ""


@dataclass(frozen=True)
class Job:
    name: str
    """Its folder, within the sweep's."""
    recipe: Path
    settings: dict[str, Any]

    def values(self) -> dict[str, Any]:
        return load_recipe(str(self.recipe), self.settings).values


def expand(sources: Sequence[str], grid: Mapping[str, list[Any]], flags: Mapping[str, Any]) -> list[Job]:
    """One job for each distinct run. The command line's grid and flags replace a sweep file's values of their keys."""
    require(not grid.keys() & flags.keys(), f"{', '.join(grid.keys() & flags.keys())} is both in --grid and a flag.")
    jobs: dict[str, Job] = {}
    for beside, block in (block for source in sources for block in _blocks(source)):
        axes = {key: [value] for key, value in block.settings.items()} | block.grid | dict(grid)
        axes = {key: values for key, values in axes.items() if key not in flags}
        require("output_dir" not in axes, "A sweep chooses each run's output_dir, so it cannot be in a grid.")
        require(all(axes.values()), "A key of the grid has no value.")
        for recipe in (find_recipe(name, beside) for name in block.recipes):
            for values in product(*axes.values()):
                chosen = dict(zip(axes, values, strict=True))
                job = Job(f"{recipe_name(recipe)}/{_folder(chosen)}", recipe.resolve(), chosen | dict(flags))
                require(jobs.setdefault(job.name, job) == job, f"Two runs would share the folder {job.name}.")
                require(len(jobs) <= _MAX_RUNS, f"The sweep has over {_MAX_RUNS} runs.")
    return list(jobs.values())


def _blocks(source: str) -> Iterator[tuple[Path, Block]]:
    path = find_recipe(source, Path())
    values = read_recipe_file(path)
    if "runs" not in values:
        yield Path(), Block([source])
        return
    sweep = build(SweepFile, values, f"key of the sweep {path}")
    for entry in sweep.runs:
        require("recipes" in entry, f"Each of the runs of {path} needs its recipes.")
        block = build(Block, entry, f"key of a run of {path}")
        yield path.parent, Block(block.recipes, sweep.grid | block.grid, block.settings)


def _folder(chosen: Mapping[str, Any]) -> str:
    """Text that is no part of a plain file name gives way to a digest."""
    text = ",".join(f"{key.removeprefix('method_args.')}={spell(value)}" for key, value in sorted(chosen.items()))
    plain = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", text)[:150]
    return (text if plain == text else f"{plain}-{digest(text)}") or "default"
