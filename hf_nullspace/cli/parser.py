"""The command line's words, as a namespace."""

import re
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from typing import Any

import yaml

from hf_nullspace import __version__
from hf_nullspace.errors import UsageError, require
from hf_nullspace.settings import load_yaml

_TRAIN_HELP = """\
RECIPE is a YAML file or a name from `hf-nullspace list recipes`; the default is quickstart.
Run again with the same --output_dir and settings, it resumes after the last finished task.

Every key of a recipe is also a flag. The usual ones:
  --model_name_or_path ID   a checkpoint (a Hub id or a folder), or alexnet, lenet or resnet18
  --dataset_name ID         a Hub id, a local copy of one, a folder or table of labelled images, or digits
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
_LEARN_HELP = """\
Adds DATA's classes to the model in the folder MODEL, or starts a model there. It needs no flags.
DATA is a folder of class folders, images with a table of their labels, such a table, or a dataset.

  --eval_data DATA          labelled images on which to measure the effect on old classes
  --from SOURCE             start MODEL as a copy of another model, a folder or a Hub id (with --revision)
  --model_name_or_path ID   the checkpoint that a new model starts from
  --method NAME             the method of a new model
  --split NAME, --image_column NAME, --label_column NAME, --class_folders top|innermost, --no_label LABEL...
                            how to read DATA, where it leaves a choice
  --base_model, --method_args.KEY, --prompt, --adapter_*
  --learning_rate, --num_train_epochs, --per_device_train_batch_size, --seed, --bf16, ...
"""
_SWEEP_HELP = """\
One run of `train` for each RECIPE and each combination of the grid. A RECIPE may also be a sweep file, such as
those of `hf-nullspace list sweeps`. Run again, it skips what is finished and resumes the rest.
Any other --KEY VALUE is a setting of every run.
"""


def parse_command(words: Sequence[str]) -> Namespace:
    parser = _parser()
    args, rest = parser.parse_known_args(words)
    if args.command == "train":
        positionals, args.settings = parse_settings(rest)
        require(len(positionals) <= 1, f"Expected one RECIPE and then --KEY VALUE pairs, not {positionals}.")
        args.recipe = positionals[0] if positionals else None
    elif args.command == "learn":
        positionals, args.settings = parse_settings(rest)
        if len(positionals) != 2:
            raise UsageError(f"Expected MODEL DATA and then --KEY VALUE pairs, not {positionals}.")
        args.model, args.data = positionals
    elif args.command == "sweep":
        args.recipes, args.settings = parse_settings(rest)
        require(args.recipes, "Expected at least one RECIPE, before the flags.")
        require(args.jobs is None or args.jobs >= 1, f"--jobs {args.jobs} must be at least 1.")
        args.grid, args.shard = _parse_grid(args.grid), _parse_shard(args.shard)
    else:
        return parser.parse_args(words)
    return args


def parse_settings(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The words before the first flag, and the flags as text, for keys that only their reader knows.

    A flag with no value is true, and one with several is a list. `--key=value` and `--a-key` work too.
    """
    positionals: list[str] = []
    flags: dict[str, list[str]] = {}
    values = positionals
    for word in words:
        if word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            key = key.replace("-", "_")
            require(key not in flags, f"--{key} is given twice.")
            values = flags[key] = [value] if equals else []
        else:
            values.append(word)
    return positionals, {key: (text if len(text) > 1 else text[0]) if text else True for key, text in flags.items()}


def _parse_grid(words: Sequence[str]) -> dict[str, list[Any]]:
    """Commas part the values, except within brackets or quotes."""
    grid: dict[str, list[Any]] = {}
    for word in words:
        key, _, values = word.partition("=")
        key = key.replace("-", "_")
        require(key and values, f"--grid takes KEY=V1,V2, not {word!r}.")
        require(key not in grid, f"--grid has {key} twice.")
        try:
            grid[key] = load_yaml(f"[{values}]")
        except yaml.YAMLError as error:
            raise UsageError(f"Cannot read the values of --grid {word}. Put any with braces in quotes.") from error
    return grid


def _parse_shard(text: str) -> tuple[int, int]:
    """Shard N is shard 0, so that counting from 0 and from 1 both cover all runs."""
    index, count = map(int, match.groups()) if (match := re.fullmatch(r"(\d+)/(\d+)", text)) else (0, 0)
    require(count and index <= count, f"--shard takes I/N, with I from 0 to N - 1 or from 1 to N, not {text!r}.")
    return index % count, count


def _parser() -> ArgumentParser:
    description = "Teach a CLIP-like model new classes without old images."
    parser = ArgumentParser(prog="hf-nullspace", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, *parents: ArgumentParser, **options: Any) -> ArgumentParser:
        options = {"description": summary, "formatter_class": RawDescriptionHelpFormatter, **options}
        return commands.add_parser(name, help=summary, parents=parents, allow_abbrev=False, **options)

    as_json, local, source, base, running = (ArgumentParser(add_help=False) for _ in range(5))
    as_json.add_argument("--json", action="store_true", help="print one JSON value")
    local.add_argument("model", metavar="MODEL", help="a model folder")
    source.add_argument("model", metavar="MODEL", help="a model folder or a Hub id")
    source.add_argument("--revision", help="a branch, tag or commit of a Hub id")
    base.add_argument("--base_model", help="where the base model is now, if it has moved")
    running.add_argument("--bf16", metavar="true|false", help="by default, on where the hardware has it")
    running.add_argument("--use_cpu", action="store_const", const=True)
    running.add_argument("--per_device_eval_batch_size", metavar="N")

    command("learn", "add classes to a model", usage="%(prog)s MODEL DATA [--KEY VALUE ...]", description=_LEARN_HELP)
    predict = command("predict", "classify images", source, base, running, as_json)
    predict.add_argument("paths", metavar="PATH", nargs="+", help="an image file, or a folder with images at any depth")
    predict.add_argument("--top_k", type=int, default=5, metavar="K", help="classes per image (default: 5)")
    predict.add_argument("--task", type=int, metavar="T", help="for a conv net: the images' task, counted from 0")
    evaluate = command("evaluate", "measure accuracy on labelled images", source, base, running, as_json)
    evaluate.add_argument("data", metavar="DATA", help="a folder of labelled images, a table of them, or a dataset")
    evaluate.add_argument("--image_column")
    evaluate.add_argument("--label_column")
    evaluate.add_argument("--split", help="by default, the test or validation split")
    evaluate.add_argument("--class_folders", choices=["top", "innermost"], help="which folders are the classes")
    evaluate.add_argument("--no_label", nargs="*", metavar="LABEL", help="the labels that stand for no label")
    evaluate.add_argument("--report", metavar="FILE.html", help="write a page with the confusion matrix and mistakes")
    embed = command("embed", "print the embeddings of images", source, base, running, as_json)
    embed.add_argument("paths", metavar="PATH", nargs="+", help="an image file, or a folder with images at any depth")
    command("info", "describe a model", source, as_json)
    change = command(
        "classes", "list, rename, remove, merge or add classes", local, base
    ).add_mutually_exclusive_group()
    change.add_argument("--rename", nargs=2, metavar=("OLD", "NEW"), action="append", default=[])
    change.add_argument("--remove", metavar="NAME", action="append", default=[])
    change.add_argument("--merge", nargs=2, metavar=("FROM", "INTO"), action="append", default=[])
    change.add_argument("--add", metavar="NAME", action="append", default=[], help="by its name alone, with no images")
    forget = command("forget", "take back what a task taught, or relabel its images", local, base)
    forget.add_argument("--task", type=int, metavar="T", required=True, help="counted from 0, as `info` lists them")
    forget.add_argument("--label", metavar="NAME", help="only the task's images with this label")
    forget.add_argument("--relabel", metavar="NEW", help="give the images this label instead")
    command("undo", "go back to the state before the last change", local)
    export = command("export", "write a model that runs without this package", source, base)
    export.add_argument("folder", metavar="DIR", help="a new or empty folder")
    export.add_argument("--format", choices=["transformers", "onnx"], default="transformers")
    export.add_argument("--int8", action="store_true", help="for onnx: 8-bit linear layers, for speed on a CPU")
    export.add_argument("--check_images", metavar="PATH", nargs="+", help="for onnx: images on which to check it")
    push = command("push", "upload a model and its card; private by default", source, base)
    push.add_argument("repo_id", metavar="REPO_ID")
    push.add_argument("--public", action="store_true")
    push.add_argument("--force", action="store_true", help="replace even a model that this one does not come from")
    push.add_argument("--include_base", action="store_true", help="let a public upload have a local base model in it")
    push.add_argument("--include_images", action="store_true", help="upload the images that a replay method stores")
    command("train", "run a sequence of tasks", usage="%(prog)s [RECIPE] [--KEY VALUE ...]", description=_TRAIN_HELP)
    usage = "%(prog)s RECIPE... [--grid KEY=V1,V2 ...] --output_dir DIR [--KEY VALUE ...]"
    sweep = command("sweep", "run recipes over a grid of settings", usage=usage, description=_SWEEP_HELP)
    sweep.add_argument("--grid", metavar="KEY=V1,V2", nargs="+", action="extend", default=[])
    sweep.add_argument("--output_dir", "--output-dir", metavar="DIR", required=True)
    sweep.add_argument("--jobs", type=int, metavar="N", help="runs at once (default: one for each GPU)")
    sweep.add_argument("--shard", metavar="I/N", default="0/1", help="only every Nth run, for one of N machines")
    sweep.add_argument("--dry_run", action="store_true", help="list the runs, and start none")
    report = command("report", "make tables and plots from runs")
    report.add_argument("folders", metavar="DIR", nargs="+", help="a folder with runs at any depth")
    report.add_argument("--output_dir", "--output-dir", metavar="DIR", help="default: the first DIR")
    command("list", "show what is available", as_json).add_argument("what", choices=["methods", "recipes", "sweeps"])
    return parser
