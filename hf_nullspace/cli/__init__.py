"""The `hf-nullspace` command: parse, call, print. Heavy imports wait until a command needs them."""

import atexit
import gc
import io
import json
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from typing import Any

from hf_nullspace.classifier.onnx import is_onnx_export
from hf_nullspace.cli import batch
from hf_nullspace.cli.parser import parse_command
from hf_nullspace.errors import UsageError
from hf_nullspace.recipe_files import describe_recipes, load_recipe
from hf_nullspace.registry import all_methods
from hf_nullspace.reporting.tables import format_table, printable


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # on Windows, a redirected output lacks most letters
    try:
        args = parse_command(sys.argv[1:] if argv is None else argv)
        if args.command == "list":
            _list(args)
        elif args.command in ("sweep", "report"):
            _log_to_stderr()
            return getattr(batch, args.command)(args)
        else:
            _run(args)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, OSError) as error:  # the second for a full disk, or a file that the user may not read
        print("hf-nullspace: error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("hf-nullspace: interrupted. What was saved before is whole.", file=sys.stderr)
        return 130
    return 0


def _list(args: Namespace) -> None:
    methods: list[dict[str, Any]] = [
        {"name": m.name, "description": m.description, "backbones": [*m.backbones], "stores_images": m.stores_images}
        for m in all_methods().values()
    ]
    entries = methods if args.what == "methods" else describe_recipes(sweeps=args.what == "sweeps")
    rows = [[entry["name"], entry["description"]] for entry in entries]
    print(json.dumps(entries, indent=2) if args.json else format_table(rows, "<"))


def _run(args: Namespace) -> None:
    if args.command == "train":
        args.recipe = load_recipe(args.recipe or "quickstart", args.settings)
    if not sys.stderr.isatty():  # the libraries read these as they are imported
        for switch in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"):
            os.environ.setdefault(switch, "1")
    is_served, stdout = args.command in ("predict", "evaluate"), sys.stdout
    is_onnx = hasattr(args, "model") and is_onnx_export(args.model)
    if is_onnx and not is_served:
        raise UsageError(f"{args.model} is an ONNX export, which only predict and evaluate take. Name its model.")
    with redirect_stdout(sys.stderr):  # standard output is for results, whatever a library prints
        with _collector_paused():
            from PIL import Image

            from hf_nullspace.data.images import MAX_PIXELS

            if not is_onnx:
                import_module("hf_nullspace.cli.commands")  # with it come torch and transformers
            command = getattr(import_module(f"hf_nullspace.cli.{'serving' if is_served else 'commands'}"), args.command)

        Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit is below the largest phone cameras
        handler = _log_to_stderr()
        for text in command(args) if is_onnx else _of_main_process(command(args), handler):
            print(text, file=stdout)


def _of_main_process(lines: Iterator[str], handler: logging.Handler) -> Iterator[str]:
    """Every process that a launcher has started runs the command, and one of them speaks."""
    from hf_nullspace.runtime import distributed
    from hf_nullspace.runtime.threads import undo_launcher_thread_limit

    handler.addFilter(lambda record: distributed.rank() == 0)
    undo_launcher_thread_limit()
    yield from (text for text in lines if distributed.rank() == 0)
    distributed.shut_down()


def _log_to_stderr() -> logging.Handler:
    handler, logger = logging.StreamHandler(), logging.getLogger("hf_nullspace")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    return handler


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The libraries' imports make objects that live until exit, which the collector would walk again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@atexit.register
def _let_triton_go() -> None:
    """It comes with torch's CUDA build, and would list its frozen objects as leaks on standard error."""
    if "triton" in sys.modules:
        gc.unfreeze()
