"""From a recipe to a run whose every setting is known and checked, before any long work."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from hf_nullspace.backbones.checkpoint import Checkpoint
from hf_nullspace.classifier.hub import prepare_repo
from hf_nullspace.classifier.parts import all_method_args, require_fitting_base
from hf_nullspace.config import LEARNING_DEFAULTS, DataSettings, ModelSettings, RunSettings, decides, own_types
from hf_nullspace.errors import UsageError, require, unknown
from hf_nullspace.experiment.benchmark import Benchmark, load_benchmark
from hf_nullspace.experiment.class_names import are_wordnet_ids
from hf_nullspace.experiment.results import has_run_id, holds_run, read_results
from hf_nullspace.files import is_vacant
from hf_nullspace.recipe_files import Recipe
from hf_nullspace.registry import DEFAULT_CHECKPOINT, DEFAULT_METHOD, HEADS, with_defaults
from hf_nullspace.reporting.runs import flat_settings
from hf_nullspace.runtime.distributed import rank
from hf_nullspace.runtime.hardware import Hardware
from hf_nullspace.settings import coerce, take
from hf_nullspace.training.arguments import check_training, training_arguments, training_types


@dataclass(frozen=True)
class Upload:
    """The `TrainingArguments` fields with which a run uploads its last model."""

    push_to_hub: bool = False
    hub_model_id: str | None = None
    hub_private_repo: bool | None = None
    hub_token: str | None = None


@dataclass(frozen=True)
class Plan:
    output_dir: Path
    benchmark: Benchmark
    run: RunSettings
    model: ModelSettings
    training: dict[str, Any]
    upload: Upload
    config: dict[str, Any]
    """All of the above as one recipe, but for the upload: repeating a run must not publish it."""
    defaults: dict[str, Any]
    """What those settings would be if no recipe or flag gave them, for this method and kind of backbone."""


def require_known_keys(keys: Iterable[str]) -> None:
    for key in sorted(set(keys) - setting_types().keys()):
        raise unknown("setting", key, setting_types())


def setting_types() -> dict[str, Any]:
    return training_types() | own_types()


def default_settings(run: RunSettings) -> dict[str, Any]:
    own = with_defaults(run.method, run.model_name_or_path, {})
    own["method_args"] = all_method_args(run.method, own["head"], own["method_args"])
    model = take(ModelSettings, own).in_use()
    return model | asdict(DataSettings()) | {"dataset_name": None} | LEARNING_DEFAULTS | own


def make_plan(recipe: Recipe) -> Plan:
    """Check the cheap things first: the settings, the output folder, the model's config, and then the data."""
    types = setting_types()
    values = coerce(recipe.values, types)
    method, base = values.get("method", DEFAULT_METHOD), values.get("model_name_or_path", DEFAULT_CHECKPOINT)
    values = coerce(with_defaults(method, base, values), types)
    upload = take(Upload, values)
    run, model, data = take(RunSettings, values), take(ModelSettings, values), take(DataSettings, values)
    require(data.dataset_name, "The recipe has no dataset_name.")
    method_args = all_method_args(run.method, model.head, run.method_args)
    training: dict[str, Any] = LEARNING_DEFAULTS | {"feature_cache": True} | check_training(values)
    # A W&B sweep's agent gives all its runs one command, and each an id.
    trial = f"/{os.environ['WANDB_RUN_ID']}" if {"WANDB_SWEEP_ID", "WANDB_RUN_ID"} <= os.environ.keys() else ""
    training["output_dir"] = training.get("output_dir") or f"runs/{recipe.name}{trial}"
    hardware = Hardware.choose(training)
    training_arguments(training, hardware)

    output_dir = Path(training["output_dir"]).expanduser()
    earlier = _earlier_config(output_dir)
    # A resumed run stays on its commit of the model, wherever the branch has moved since.
    pinned = earlier["model_revision"] if earlier.get("model_name_or_path") == run.model_name_or_path else None
    checkpoint = Checkpoint.find(run.model_name_or_path, run.model_revision or pinned)
    require_fitting_base(run.method, checkpoint, model, asdict(data) | method_args | training)
    run = RunSettings(run.model_name_or_path, checkpoint.revision, run.method, method_args)
    benchmark = load_benchmark(data, recipe.hints)
    require(
        not (HEADS[model.head].needs_text and are_wordnet_ids(benchmark.class_names[0])),
        f"{run.method} scores classes by name, and these are WordNet ids, such as {benchmark.class_names[0][0]}. "
        "Name them with rename_classes, or with one of wordnet_names for each class.",
    )
    num_images = sum(len(task["train"]) for task in benchmark.tasks)
    training["torch_compile"] = model.adapter != "none" and hardware.wants_compiling(training, num_images)

    config = asdict(run) | model.in_use() | asdict(benchmark.settings) | training | hardware.as_settings()
    defaults = default_settings(run)
    require_same_run(config, defaults, output_dir)
    if upload.push_to_hub:
        repo_id, private = upload.hub_model_id or output_dir.resolve().name, upload.hub_private_repo is not False
        if rank() == 0:
            repo_id = prepare_repo(repo_id, checkpoint, private, upload.hub_token, output_dir / "model")
        upload = replace(upload, hub_model_id=repo_id, hub_private_repo=private)
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot create the output_dir: {error}") from error
    return Plan(output_dir, benchmark, run, model, training, upload, config, defaults)


def _earlier_config(output_dir: Path) -> dict[str, Any]:
    """The settings of the run that the folder holds, if it holds one."""
    if is_vacant(output_dir) or (has_run_id(output_dir) and not holds_run(output_dir)):
        return {}
    require(
        holds_run(output_dir),
        f"The output_dir {output_dir} is neither empty nor an earlier run. Choose another; nothing in it was touched.",
    )
    return read_results(output_dir)["config"]


def require_same_run(config: dict[str, Any], defaults: dict[str, Any], output_dir: Path) -> None:
    """Compare the settings that decide the result. One that the earlier run does not list had its default."""
    before, now = flat_settings(defaults) | flat_settings(_earlier_config(output_dir) or config), flat_settings(config)
    changes = [
        f"  {key}: {before.get(key)!r} before, {value!r} now"
        for key, value in now.items()
        if decides(key) and before.get(key) != value
    ]
    heading = f"{output_dir} holds a run with other settings. Choose another --output_dir, or delete that one."
    require(not changes, "\n".join([heading, *changes]))
