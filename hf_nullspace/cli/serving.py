"""The commands that also take an ONNX export, for which they import no torch. Each yields its lines of output."""

import json
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from hf_nullspace.classifier.onnx import is_onnx_export
from hf_nullspace.classifier.predictor import Predictor
from hf_nullspace.data.fitting import unreadable_message
from hf_nullspace.data.images import ImageSource
from hf_nullspace.data.walk import images_among
from hf_nullspace.errors import require
from hf_nullspace.reporting.summaries import evaluation_summary
from hf_nullspace.reporting.tables import printable

if TYPE_CHECKING:
    from hf_nullspace.classifier.classifier import ContinualClassifier


def predict(args: Namespace) -> Iterator[str]:
    paths = given_images(args)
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


def given_images(args: Namespace) -> Iterator[ImageSource]:
    missing = [path for path in args.paths if not Path(path).exists()]
    require(len(missing) < len(args.paths), f"There is no such file or folder: {', '.join(missing)}.")
    return images_among(args.paths)


def load_model(args: Namespace) -> ContinualClassifier:
    from hf_nullspace.classifier.classifier import ContinualClassifier

    given = {key: getattr(args, key) for key in ("bf16", "use_cpu", "per_device_eval_batch_size")}
    settings = {key: value for key, value in given.items() if value is not None}
    return ContinualClassifier.from_pretrained(args.model, args.revision, args.base_model, **settings)


def _load(args: Namespace) -> Predictor:
    if not is_onnx_export(args.model):
        return load_model(args)
    from hf_nullspace.classifier.onnx.runner import OnnxClassifier

    for flag in ("revision", "base_model", "bf16", "per_device_eval_batch_size"):
        require(getattr(args, flag) is None, f"--{flag} is for a model, and {args.model} is an ONNX export.")
    return OnnxClassifier(args.model)
