"""The `learn` command: start or load a model, teach it and save it, while no other command changes it."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_nullspace.classifier.classifier import ContinualClassifier
from hf_nullspace.classifier.parts import all_method_args
from hf_nullspace.classifier.state import ModelState
from hf_nullspace.classifier.storage import holds_model, open_model, require_model_or_vacant
from hf_nullspace.classifier.task_data import TaskData
from hf_nullspace.config import ModelSettings, RunSettings
from hf_nullspace.data.reading import Reading
from hf_nullspace.errors import require
from hf_nullspace.files import locked
from hf_nullspace.recipe_files import Recipe
from hf_nullspace.registry import DEFAULT_CHECKPOINT, DEFAULT_METHOD
from hf_nullspace.runtime.distributed import barrier, rank
from hf_nullspace.runtime.hardware import Hardware
from hf_nullspace.settings import coerce, field_types, take
from hf_nullspace.training.arguments import training_types

logger = logging.getLogger(__name__)

_OPTIONS = ("from", "revision", "base_model", "eval_data")
_STARTING = field_types(RunSettings) | field_types(ModelSettings)


def learn_into(folder: Path, data: str, given: dict[str, Any]) -> Iterator[str]:
    flags = Recipe("learn")
    flags.override(given)
    settings = coerce(flags.values, dict.fromkeys(_OPTIONS, str) | field_types(Reading) | _STARTING | training_types())
    options = {key: settings.pop(key, None) for key in _OPTIONS}
    require_model_or_vacant(folder)
    task = TaskData.read(data, reading := take(Reading, settings))
    command = task.digest({key: value for key, value in flags.values.items() if key != "eval_data"})

    Hardware.choose(settings)  # this joins the processes of `accelerate launch`, of which the first takes the lock
    with ExitStack() as stack:
        if rank() == 0:
            stack.enter_context(locked(folder))
        barrier()
        exists = holds_model(folder)
        # A command that was stopped just after its save is run again. Its images must not count twice.
        if exists and open_model(folder).manifest.last_command == command:
            yield f"The model in {folder} has just learned these images, with these flags. Nothing changed."
            return
        require(not (exists and options["from"]), f"--from starts a new model, and {folder} holds one already.")
        if exists or options["from"]:
            fixed = {key: settings.pop(key) for key in _STARTING if key in settings}
            source = options["from"] or folder
            classifier = ContinualClassifier.from_pretrained(
                source, options["revision"], options["base_model"], **settings
            )
            _require_unchanged(classifier.state, fixed)
        else:
            base = settings.get("model_name_or_path", DEFAULT_CHECKPOINT)
            method = settings.get("method", DEFAULT_METHOD)
            logger.info("There is no model in %s, so a new one starts, from %s with %s.", folder, base, method)
            classifier = ContinualClassifier.from_base(**settings)
        report = classifier.learn(task, eval_data=options["eval_data"], **vars(reading))
        changed = report.task is not None or not exists
        if changed:
            classifier.state = replace(classifier.state, manifest=replace(classifier.manifest, last_command=command))
            classifier.save_pretrained(folder)
    yield str(report)
    if not changed:
        return
    yield f"{'Updated the' if exists else 'Started a new'} model in {folder}. It has {len(classifier.classes)} classes."


def _require_unchanged(state: ModelState, given: dict[str, Any]) -> None:
    """A script may repeat the flags with which it started a model, but it cannot change them."""
    manifest = state.manifest
    actual = manifest.model.in_use() | {
        "model_name_or_path": manifest.base_model.name_or_path,
        "model_revision": manifest.base_model.revision,
        "method": manifest.method,
        "method_args": manifest.method_args,
    }
    name = given.get("model_name_or_path")
    if name and manifest.base_model.is_folder and (base := Path(name).expanduser()).is_dir():
        given["model_name_or_path"] = str(base.resolve())
    if "method_args" in given and given.get("method", manifest.method) == manifest.method:
        given["method_args"] = all_method_args(
            manifest.method, manifest.model.head, manifest.method_args | given["method_args"]
        )
    for key, value in given.items():
        require(
            value == actual.get(key, value),
            f"The model has {key}={actual.get(key)!r}, which cannot change to {value!r}.",
        )
