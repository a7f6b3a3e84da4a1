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
from hf_nullspace.cli.serving import given_images, load_model
from hf_nullspace.errors import require
from hf_nullspace.files import locked
from hf_nullspace.reporting.summaries import forget_summary, info_summary
from hf_nullspace.reporting.tables import closing_table, format_table, printable


def train(args: Namespace) -> Iterator[str]:
    from hf_nullspace.experiment.run import run

    results = run(args.recipe)
    yield closing_table(results)
    yield f"The results and the model are in {results['config']['output_dir']}"


def learn(args: Namespace) -> Iterator[str]:
    from hf_nullspace.cli.learn import learn_into

    yield from learn_into(Path(args.model).expanduser(), args.data, args.settings)


def embed(args: Namespace) -> Iterator[str]:
    paths = list(given_images(args))
    require(paths, f"There is no image under {', '.join(args.paths)}.")
    for index, (path, row) in enumerate(zip(paths, load_model(args).embed(paths), strict=True)):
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
    from hf_nullspace.classifier import export

    state = open_model(args.model, args.revision).with_base(args.base_model)
    check = export.export(state, args.folder, args.format, args.int8, args.check_images)
    if check is None:
        yield f'Load it with pipeline("image-classification", {json.dumps(args.folder)}, trust_remote_code=True).'
    else:
        advice = " To compare the best classes too, export with --check_images." * (check.generated and args.int8)
        yield f"{check}{advice}"
        yield f"The export is in {printable(args.folder)}. `predict` and `evaluate` take it as their MODEL."


def push(args: Namespace) -> Iterator[str]:
    state = open_model(args.model, args.revision).with_base(args.base_model)
    if args.base_model:  # the upload names it, so it must be the right one
        load_verified(state.manifest.base_model, state.manifest.base_fingerprint)
    yield push_model(state, args.repo_id, not args.public, args.include_base, None, args.include_images, args.force)


@contextmanager
def _changing(folder: Path, args: Namespace) -> Iterator[ContinualClassifier]:
    """All that is done to the classifier is saved as one change, while no other command makes one."""
    require_model(folder)
    with locked(folder):
        classifier = ContinualClassifier.from_pretrained(folder, base_model=args.base_model)
        yield classifier
        classifier.save_pretrained(folder)
