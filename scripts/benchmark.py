"""Time the package, each piece of work and its baseline in the same run. docs/performance.md has the figures."""

import argparse
import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator

from benchmarks import commands, conv, growth, methods, photos, steps
from benchmarks.common import DEVICE, Row
from hf_nullspace.experiment.results import environment
from hf_nullspace.registry import DEFAULT_CHECKPOINT
from hf_nullspace.reporting.tables import format_table

_TARGETS = (
    photos.serving,
    photos.learning,
    steps.dmnsp_step,
    growth.one_more_class,
    growth.memory,
    methods.adam_nscl_step,
)
_OTHERS = (
    *(steps.steps, commands.commands),
    *(methods.adapter_methods, methods.conv_methods, methods.between_tasks, conv.conv, growth.growth),
)
PARTS: dict[str, Callable[[Namespace], Iterator[Row]]] = {part.__name__: part for part in _TARGETS + _OTHERS}


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts",
        nargs="+",
        default=[part.__name__ for part in _TARGETS],
        choices=PARTS,
        help="default: the first six, which have the targets",
    )
    parser.add_argument("--model_name_or_path", default=DEFAULT_CHECKPOINT)
    parser.add_argument("--dataset_name", default="uoft-cs/cifar100", help="`conv` needs 50 classes, and the rest 10")
    parser.add_argument("--label_column")
    parser.add_argument("--rounds", type=int, default=3, help="the table has the medians")
    parser.add_argument("--batch_size", type=int, default=128 if on_gpu else 16)
    parser.add_argument("--steps", type=int, default=30 if on_gpu else 3, help="timed steps, after a warm-up")
    parser.add_argument("--workers", type=int, default=8 if on_gpu else 0, help="loader processes of the baselines")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=on_gpu, help="for `steps`")
    parser.add_argument("--photos", type=int, default=100, help="those that `serving` and `commands` learn")
    parser.add_argument("--photo_dataset", help="for `serving` and `learning`: photos with a train and a test split")
    parser.add_argument("--test_photos", type=int, default=1000, help="for `serving` and `learning`, at most")
    parser.add_argument("--learn_photos", type=int, default=1000, help="for `learning`")
    parser.add_argument("--learn_model", help="for `learning`, in place of --model_name_or_path")
    parser.add_argument("--task_images", type=int, default=5000, help="for the conv nets")
    parser.add_argument(
        "--scale", type=float, default=1, help="a factor on the sizes of `growth`, `one_more_class` and `memory`"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not options.photo_dataset and {"serving", "learning"} & set(options.parts):
        parser.error("The parts serving and learning need --photo_dataset.")

    rows = []
    for part in options.parts:
        for row in PARTS[part](options):
            print(row, file=sys.stderr, flush=True)
            rows.append(row)
    if options.json:
        content = {"options": vars(options), "environment": environment(DEVICE), "rows": [r._asdict() for r in rows]}
        print(json.dumps(content, indent=2))
    else:
        heading = ["Work", "Unit", "hf-nullspace", "Baseline", "Its value", "Ratio", "Target"]
        print(
            format_table([heading, *([*row[:-1], row.ratio, row.target] for row in rows)]),
            environment(DEVICE),
            sep="\n\n",
        )


if __name__ == "__main__":
    main()
