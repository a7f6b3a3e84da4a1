"""Finding runs, and deciding which of them may be compared and which may be averaged."""

import hashlib
import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from pydantic import Field, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass as checked_dataclass

from hf_nullspace.config import decides
from hf_nullspace.errors import require

logger = logging.getLogger(__name__)

RESULTS, RESULTS_VERSION = "results.json", 1

# Runs that differ in these get tables of their own.
_PROTOCOL = (
    *("model_name_or_path", "model_revision", "dataset_name", "dataset_revision", "class_order", "num_tasks"),
    *("max_train_per_class", "validation_per_class", "split_seed", "resplit_seed"),
    *("scramble_pixels", "eval_batch_statistics"),
)
SEEDS = ("seed", "data_seed")


def flat_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    method_args = {f"method_args.{key}": value for key, value in (config.get("method_args") or {}).items()}
    return {key: value for key, value in config.items() if key != "method_args"} | method_args


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


@checked_dataclass
class Run:
    """What a report reads of a `results.json`."""

    method: str
    config: dict[str, Any]
    tasks: list[list[str]] = Field(min_length=1)
    accuracy_matrix: list[list[float | None]] = Field(min_length=1)
    metrics: dict[str, float | None] = Field()
    saved_model_metrics: dict[str, float | None] | None = None
    test_sizes: list[int] | None = None
    initial_accuracy: list[float | None] | None = None
    zero_shot: float | None = None
    residuals: list[dict[str, float] | None] | None = None
    history: list[dict[str, Any]] | None = None
    defaults: dict[str, Any] | None = None
    seconds: dict[str, float | None] | None = None
    stored_images: int | None = None
    state_bytes: int | None = None
    peak_memory_bytes: int | None = None
    world_size: int = 1

    @property
    def is_joint(self) -> bool:
        return self.metrics.get("avg") is None

    @property
    def is_finished(self) -> bool:
        return self.is_joint or len(self.accuracy_matrix) == len(self.tasks)

    @cached_property
    def protocol(self) -> dict[str, Any]:
        # The tasks stand for every setting that shapes them.
        return {key: self.config.get(key) for key in _PROTOCOL} | {"tasks": digest([self.tasks, self.test_sizes])}

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All else that decides the result, but for the seeds."""
        flat = flat_settings(self.config) | {"method": self.method}
        return {key: value for key, value in flat.items() if key not in _PROTOCOL + SEEDS and decides(key)} | {
            "world_size": self.world_size
        }


parse_run = TypeAdapter(Run).validate_python


@dataclass(frozen=True)
class Variant:
    """A row of a table: runs that differ in their seeds alone."""

    runs: list[Run]
    swept: dict[str, Any]
    """Its values of the settings that vary among its method's rows."""

    @property
    def method(self) -> str:
        return self.runs[0].method

    @property
    def label(self) -> str:
        return f"{self.method} ({describe(self.swept)})" if self.swept else self.method


@dataclass(frozen=True)
class Comparison:
    """A table: variants on one model, one dataset and one sequence of tasks."""

    title: str
    variants: list[Variant]


def find_runs(folders: Sequence[Path]) -> list[Run]:
    """The finished runs under the folders. Any other `results.json` is named in a warning."""
    for folder in folders:
        require(folder.is_dir(), f"There is no folder {folder}.")
    paths = {
        Path(root, RESULTS).resolve() for folder in folders for root, _, names in os.walk(folder) if RESULTS in names
    }
    runs: dict[str, Run] = {}
    for path in sorted(paths):
        try:
            content = json.loads(path.read_bytes())
            run = parse_run(content)
        except (ValueError, OSError) as error:
            why = "it is not a run's" if isinstance(error, ValidationError) else error
            logger.warning("Left out %s: %s.", path, why)
            continue
        identity = json.dumps([run.protocol, run.settings, [run.config.get(key) for key in SEEDS]], sort_keys=True)
        if content.get("format_version") != RESULTS_VERSION:
            logger.warning("Left out %s: its format_version is not %d. Upgrade the package.", path, RESULTS_VERSION)
        elif not run.is_finished:
            logger.warning("Left out %s: it has %d of %d tasks.", path, len(run.accuracy_matrix), len(run.tasks))
        elif runs.setdefault(identity, run) is not run:
            logger.warning("Left out %s: another run has the same settings and seed.", path)
    require(runs, f"There is no finished run's {RESULTS} under {', '.join(map(str, folders))}.")
    return list(runs.values())


def compare(runs: Sequence[Run]) -> list[Comparison]:
    """Those with the most runs come first."""
    tables = sorted(_grouped(runs, "protocol"), key=len, reverse=True)
    namesakes = defaultdict(list)
    for table in tables:
        namesakes[_name(table[0])].append(table[0].protocol)
    differing = {name: _varying(protocols) for name, protocols in namesakes.items()}
    comparisons = []
    for table in tables:
        name, protocol = _name(table[0]), table[0].protocol
        keys = [key for key in differing[name] if key != "tasks"] or differing[name]
        title = f"{name} ({describe({key: protocol[key] for key in keys})})" if keys else name
        comparisons.append(Comparison(title, _variants(table)))
    return comparisons


def describe(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key.removeprefix('method_args.')}={spell(value)}" for key, value in settings.items())


def spell(value: Any) -> str:
    text = value if isinstance(value, str) else f"{value:.10g}" if isinstance(value, float) else json.dumps(value)
    return text if len(text) <= 48 else f"{text[:24]}... #{digest(value)}"


def _name(run: Run) -> str:
    dataset, model = (PurePath(str(run.config.get(key))).name for key in ("dataset_name", "model_name_or_path"))
    return f"{dataset}, {sum(map(len, run.tasks))} classes in {len(run.tasks)} tasks, on {model}"


def _variants(table: list[Run]) -> list[Variant]:
    variants = []
    for same_method in _grouped(table, "method"):
        rows = _grouped(same_method, "settings")
        keys = _varying([row[0].settings for row in rows])
        variants += [Variant(row, {key: row[0].settings.get(key) for key in keys}) for row in rows]
    return sorted(variants, key=lambda variant: (variant.method, [order_of(value) for value in variant.swept.values()]))


def order_of(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (0, spell(value))


def _grouped(runs: Iterable[Run], attribute: str) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[json.dumps(getattr(run, attribute), sort_keys=True)].append(run)
    return list(groups.values())


def _varying(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if any(mapping.get(key) != mappings[0].get(key) for mapping in mappings)]
