"""One function per command that needs torch. Each yields its lines of standard output."""

import json
import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hf_nullspace.catalog import DEFAULT_CHECKPOINT, DEFAULT_METHOD
from hf_nullspace.classifier.classifier import ContinualClassifier
from hf_nullspace.classifier.hub import push_model
from hf_nullspace.classifier.settings import Hardware, ModelSettings, training_types
from hf_nullspace.classifier.state import ModelState
from hf_nullspace.classifier.storage import (
    holds_model,
    open_model,
    require_model,
    require_model_or_vacant,
    undo_last_change,
    write_model,
)
from hf_nullspace.data.cache import unreadable_message
from hf_nullspace.data.walk import images_under
from hf_nullspace.errors import require
from hf_nullspace.files import locked
from hf_nullspace.methods import create_method
from hf_nullspace.models.checkpoint import load_verified
from hf_nullspace.recipe_files import Recipe, RunSettings
from hf_nullspace.reporting.summaries import evaluation_summary, info_summary
from hf_nullspace.reporting.tables import closing_table, format_table
from hf_nullspace.runtime.distributed import barrier, rank
from hf_nullspace.settings import coerce, field_types

logger = logging.getLogger(__name__)

_DATA_OPTIONS = ("eval_data", "image_column", "label_column")
_LEARN_OPTIONS = ("from", "revision", "base_model", *_DATA_OPTIONS)


def train(args: Namespace) -> Iterator[str]:
    from hf_nullspace.experiment.run import run

    results = run(args.recipe)
    yield closing_table(results)
    yield f"The results and the model are in {results['config']['output_dir']}"


def learn(args: Namespace) -> Iterator[str]:
    flags = Recipe("learn")
    flags.override(args.settings)
    starting = field_types(RunSettings) | field_types(ModelSettings)
    settings = coerce(flags.values, dict.fromkeys(_LEARN_OPTIONS, str) | starting | training_types())
    options = {key: settings.pop(key, None) for key in _LEARN_OPTIONS}
    folder = Path(args.model).expanduser()

    Hardware.choose(settings)  # this joins the processes of `accelerate launch`, of which the first takes the lock
    with ExitStack() as stack:
        if rank() == 0:
            require_model_or_vacant(folder)
            stack.enter_context(locked(folder))
        barrier()
        exists = holds_model(folder)
        require(not (exists and options["from"]), f"--from starts a new model, and {folder} holds one already.")
        if exists or options["from"]:
            fixed = {key: settings.pop(key) for key in starting if key in settings}
            source = options["from"] or folder
            classifier = ContinualClassifier.from_pretrained(
                source, options["revision"], options["base_model"], **settings
            )
            _require_unchanged(classifier.state, fixed)
        else:
            base, method = (
                settings.get("model_name_or_path", DEFAULT_CHECKPOINT),
                settings.get("method", DEFAULT_METHOD),
            )
            logger.info("There is no model in %s, so a new one starts, from %s with %s.", folder, base, method)
            classifier = ContinualClassifier.from_base(**settings)
        report = classifier.learn(args.data, **{key: options[key] for key in _DATA_OPTIONS})
        classifier.save_pretrained(folder)
    yield str(report)
    yield f"{'Updated the' if exists else 'Started a new'} model in {folder}. It has {len(classifier.classes)} classes."


def predict(args: Namespace) -> Iterator[str]:
    missing = [path for path in args.paths if not Path(path).exists()]
    require(len(missing) < len(args.paths), f"There is no such file or folder: {', '.join(missing)}.")
    paths = (image for path in args.paths for image in (images_under(path) if Path(path).is_dir() else [path]))

    faults, count = [], 0
    for path, answer in _load(args).predict_each(paths, args.top_k, args.task):
        if isinstance(answer, str):
            faults.append(f"{path}: {answer}")
            continue
        count += 1
        if args.json:  # one array, written as it grows
            yield ("[" if count == 1 else ",") + json.dumps({"path": path, "predictions": answer})
        else:
            yield "\t".join([str(path), *(f"{p['label']} {p['score']:.1%}" for p in answer)])
    require(count or faults, f"There is no image under {', '.join(args.paths)}.")
    if args.json:
        yield "]" if count else "[]"
    require(not faults, unreadable_message(faults))


def evaluate(args: Namespace) -> Iterator[str]:
    result = _load(args).evaluate(args.data, args.image_column, args.label_column)
    yield json.dumps(result, indent=2) if args.json else evaluation_summary(result)


def info(args: Namespace) -> Iterator[str]:
    facts = open_model(args.model, args.revision).info()
    yield json.dumps(facts, indent=2) if args.json else info_summary(facts)


def classes(args: Namespace) -> Iterator[str]:
    folder = Path(args.model).expanduser()
    require_model(folder)
    if args.rename or args.remove:
        with locked(folder):
            state = open_model(folder)
            for old, new in args.rename:
                state = state.renamed(old, new)
            for name in args.remove:
                state = state.without_class(name)
            write_model(folder, state)
    yield format_table(list(enumerate(open_model(folder).manifest.classes)), "<")


def undo(args: Namespace) -> Iterator[str]:
    folder = Path(args.model).expanduser()
    require_model(folder)
    with locked(folder):
        state = undo_last_change(folder)
    yield f"The model in {args.model} is back to before its last change. It has {len(state.manifest.classes)} classes."


def export(args: Namespace) -> Iterator[str]:
    from hf_nullspace.classifier.export import export_model

    export_model(open_model(args.model, args.revision).with_base(args.base_model), args.folder)
    yield f'Load it with pipeline("image-classification", {json.dumps(args.folder)}, trust_remote_code=True).'


def push(args: Namespace) -> Iterator[str]:
    state = open_model(args.model, args.revision).with_base(args.base_model)
    if args.base_model:  # the upload names it, so it must be the right one
        load_verified(state.manifest.base_model, state.manifest.base_model, state.manifest.base_fingerprint)
    yield push_model(state, args.repo_id, not args.public, args.include_base, include_images=args.include_images)


def _load(args: Namespace) -> ContinualClassifier:
    given = {key: getattr(args, key) for key in ("bf16", "use_cpu", "per_device_eval_batch_size")}
    settings = {key: value for key, value in given.items() if value is not None}
    return ContinualClassifier.from_pretrained(args.model, args.revision, args.base_model, **settings)


def _require_unchanged(state: ModelState, given: dict[str, Any]) -> None:
    """A script may repeat the flags with which it started a model, but it cannot change them."""
    manifest = state.manifest
    actual = vars(ModelSettings.of(manifest.prompt, state.config)) | {
        "model_name_or_path": manifest.base_model.name_or_path,
        "model_revision": manifest.base_model.revision,
        "method": manifest.method,
        "method_args": manifest.method_args,
    }
    name = given.get("model_name_or_path")
    if name and not state.is_conv and (base := Path(name).expanduser()).is_dir():
        given["model_name_or_path"] = str(base.resolve())
    if "method_args" in given and given.get("method", manifest.method) == manifest.method:
        given["method_args"] = vars(create_method(manifest.method, manifest.method_args | given["method_args"]).config)
    for key, value in given.items():
        require(value == actual[key], f"The model has {key}={actual[key]!r}, which cannot change to {value!r}.")
