"""One function per command that needs torch. Each yields its lines of standard output."""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hf_nullspace.backbones.checkpoint import load_verified
from hf_nullspace.classifier.classifier import ContinualClassifier
from hf_nullspace.classifier.hub import push_model
from hf_nullspace.classifier.storage import (
    open_model,
    require_model,
    undo_last_change,
    write_model,
)
from hf_nullspace.data.cache import unreadable_message
from hf_nullspace.data.walk import images_under
from hf_nullspace.errors import require
from hf_nullspace.files import locked
from hf_nullspace.reporting.summaries import evaluation_summary, forget_summary, info_summary
from hf_nullspace.reporting.tables import closing_table, format_table, printable


def train(args: Namespace) -> Iterator[str]:
    from hf_nullspace.experiment.run import run

    results = run(args.recipe)
    yield closing_table(results)
    yield f"The results and the model are in {results['config']['output_dir']}"


def learn(args: Namespace) -> Iterator[str]:
    from hf_nullspace.cli.learn import learn_into

    yield from learn_into(Path(args.model).expanduser(), args.data, args.settings)


def predict(args: Namespace) -> Iterator[str]:
    paths = _images(args)
    faults, count = [], 0
    for path, answer in _load(args).predict_each(paths, args.top_k, args.task):
        if isinstance(answer, str):
            faults.append(f"{path}: {answer}")
            continue
        count += 1
        if args.json:  # one array, written as it grows
            yield ("[" if count == 1 else ",") + json.dumps(
                {"path": path, "predictions": answer, "unknown": answer.unknown, "familiarity": answer.familiarity}
            )
        else:
            cells = [str(path), *(f"{p['label']} {p['score']:.1%}" for p in answer)]
            if answer.familiarity is not None:
                cells.append(f"{'UNKNOWN, ' if answer.unknown else ''}familiarity {answer.familiarity:.3f}")
            yield "\t".join(map(printable, cells))
    require(count or faults, f"There is no image under {', '.join(args.paths)}.")
    if args.json:
        yield "]" if count else "[]"
    require(not faults, unreadable_message(faults))


def evaluate(args: Namespace) -> Iterator[str]:
    reading = {
        key: getattr(args, key) for key in ("image_column", "label_column", "class_folders", "no_label", "split")
    }
    result = _load(args).evaluate(args.data, report=args.report, **reading)
    yield json.dumps(result, indent=2) if args.json else evaluation_summary(result)


def embed(args: Namespace) -> Iterator[str]:
    paths = list(_images(args))
    require(paths, f"There is no image under {', '.join(args.paths)}.")
    for index, (path, row) in enumerate(zip(paths, _load(args).embed(paths), strict=True)):
        if args.json:
            yield ("," if index else "[") + json.dumps({"path": path, "embedding": row.tolist()})
        else:
            yield "\t".join([printable(str(path)), *(f"{value:.7g}" for value in row.tolist())])
    if args.json:
        yield "]"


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
    elif args.merge or args.add:
        with _changing(folder, args) as classifier:
            for source, into in args.merge:
                classifier.merge_classes(source, into)
            for name in args.add:
                classifier.add_class(name)
    yield format_table(list(enumerate(open_model(folder).manifest.classes)), "<")


def forget(args: Namespace) -> Iterator[str]:
    with _changing(Path(args.model).expanduser(), args) as classifier:
        before = classifier.classes
        classifier.forget(args.task, args.label, args.relabel)
    gone = sorted(set(before) - set(classifier.classes))
    yield forget_summary(args.task, args.label, args.relabel, gone, args.task in classifier.manifest.head_only_tasks)


def undo(args: Namespace) -> Iterator[str]:
    state = undo_last_change(args.model)
    yield f"The model in {args.model} is back to before its last change. It has {len(state.manifest.classes)} classes."


def export(args: Namespace) -> Iterator[str]:
    from hf_nullspace.classifier.export import export_model

    export_model(open_model(args.model, args.revision).with_base(args.base_model), args.folder)
    yield f'Load it with pipeline("image-classification", {json.dumps(args.folder)}, trust_remote_code=True).'


def push(args: Namespace) -> Iterator[str]:
    state = open_model(args.model, args.revision).with_base(args.base_model)
    if args.base_model:  # the upload names it, so it must be the right one
        load_verified(state.manifest.base_model, state.manifest.base_fingerprint)
    yield push_model(state, args.repo_id, not args.public, args.include_base, None, args.include_images, args.force)


def _images(args: Namespace) -> Iterator[str]:
    missing = [path for path in args.paths if not Path(path).exists()]
    require(len(missing) < len(args.paths), f"There is no such file or folder: {', '.join(missing)}.")
    return (image for path in args.paths for image in (images_under(path) if Path(path).is_dir() else [path]))


@contextmanager
def _changing(folder: Path, args: Namespace) -> Iterator[ContinualClassifier]:
    """All that is done to the classifier is saved as one change, while no other command makes one."""
    require_model(folder)
    with locked(folder):
        classifier = ContinualClassifier.from_pretrained(folder, base_model=args.base_model)
        yield classifier
        classifier.save_pretrained(folder)


def _load(args: Namespace) -> ContinualClassifier:
    given = {key: getattr(args, key) for key in ("bf16", "use_cpu", "per_device_eval_batch_size")}
    settings = {key: value for key, value in given.items() if value is not None}
    return ContinualClassifier.from_pretrained(args.model, args.revision, args.base_model, **settings)
