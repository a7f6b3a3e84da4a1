"""The `hf-nullspace` command: parse, call, print. Heavy imports wait until a command needs them."""

import argparse
import json
import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from hf_nullspace import __version__
from hf_nullspace.catalog import METHODS
from hf_nullspace.cli.flags import parse_settings
from hf_nullspace.errors import UsageError
from hf_nullspace.experiment.recipes import describe_recipes, load_recipe
from hf_nullspace.reporting.tables import closing_table, format_table

_TRAIN_HELP = """\
RECIPE is a YAML file or a name from `hf-nullspace list recipes`; the default is quickstart.
Run again with the same --output_dir and settings, it resumes after the last finished task.

Every key of a recipe is also a flag. The usual ones:
  --model_name_or_path ID   a CLIP or SigLIP checkpoint: a Hub id or a folder
  --dataset_name ID         a Hub id, a local copy of one, a folder of class folders, or digits
  --num_tasks N             how many tasks the classes are shared among
  --class_order ORDER       a seed, or a list of ids or names
  --max_classes N, --max_train_per_class N, --max_eval_per_class N
                            shrink any recipe
  --method NAME             one of `hf-nullspace list methods`
  --method_args.KEY VALUE   a setting of that method, such as --method_args.zeta 10
  --output_dir DIR          the default is runs/RECIPE
  --learning_rate, --num_train_epochs, --per_device_train_batch_size, --seed, --bf16, ...
                            the fields of transformers.TrainingArguments
"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    argv = list(sys.argv[1:] if argv is None else argv)
    args, unparsed = parser.parse_known_args(argv)
    try:
        if args.command == "train":
            _train(unparsed)
        else:
            _list(parser.parse_args(argv))
    except UsageError as error:
        print(f"hf-nullspace: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("hf-nullspace: interrupted. The same command resumes after the last finished task.", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-nullspace", description="Teach a CLIP-like model new classes without old images.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "train",
        help="run a sequence of tasks",
        usage="%(prog)s [RECIPE] [--KEY VALUE ...]",
        description=_TRAIN_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    listing = commands.add_parser("list", help="show the methods or the shipped recipes")
    listing.add_argument("what", choices=["methods", "recipes"])
    listing.add_argument("--json", action="store_true", help="print one JSON value")
    return parser


def _train(words: list[str]) -> None:
    name, settings = parse_settings(words)
    recipe = load_recipe(name or "quickstart", settings)
    with redirect_stdout(sys.stderr):  # standard output is for results, whatever a library prints
        from hf_nullspace.experiment.run import run
        from hf_nullspace.runtime import distributed
        from hf_nullspace.runtime.threads import undo_launcher_thread_limit

        _log_to_stderr()
        undo_launcher_thread_limit()
        results = run(recipe)
        is_main = distributed.rank() == 0
        distributed.shut_down()
    if is_main:
        print(closing_table(results))
        print(f"The results and the model are in {results['config']['output_dir']}")


def _list(args: argparse.Namespace) -> None:
    methods = [{"name": info.name, "description": info.description} for info in METHODS.values()]
    entries = methods if args.what == "methods" else describe_recipes()
    print(json.dumps(entries, indent=2) if args.json else format_table([[*entry.values()] for entry in entries], "<"))


def _log_to_stderr() -> None:
    from hf_nullspace.runtime.distributed import rank

    logger = logging.getLogger("hf_nullspace")
    handler = logging.StreamHandler()
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    handler.addFilter(lambda record: rank() == 0)
