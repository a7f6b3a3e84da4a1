"""Time the package, each piece of work beside its baseline in the same run. docs/performance.md has the figures."""

import argparse
import json
import sys

from benchmarks import commands, conv, growth, methods, steps
from benchmarks.common import DEVICE
from hf_nullspace.experiment.results import environment
from hf_nullspace.registry import DEFAULT_CHECKPOINT
from hf_nullspace.reporting.tables import format_table

_FUNCTIONS = (
    *(steps.steps, commands.commands),
    *(methods.adapter_methods, methods.conv_methods, methods.between_tasks, conv.conv, growth.growth),
)
PARTS = {function.__name__: function for function in _FUNCTIONS}


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--model_name_or_path", default=DEFAULT_CHECKPOINT)
    parser.add_argument("--dataset_name", default="uoft-cs/cifar100", help="`conv` needs 50 classes, and the rest 10")
    parser.add_argument("--label_column")
    parser.add_argument("--rounds", type=int, default=3, help="the table has the medians")
    parser.add_argument("--batch_size", type=int, default=128 if on_gpu else 16)
    parser.add_argument("--steps", type=int, default=30 if on_gpu else 3, help="timed steps, after a warm-up")
    parser.add_argument("--workers", type=int, default=8 if on_gpu else 0, help="loader processes of the baselines")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=on_gpu, help="for `steps`")
    parser.add_argument("--photos", type=int, default=100, help="for `commands`")
    parser.add_argument("--task_images", type=int, default=5000, help="for the conv nets")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the sizes of `growth`")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    rows = []
    for part in options.parts:
        for row in PARTS[part](options):
            print(row, file=sys.stderr, flush=True)
            rows.append(row)
    if options.json:
        content = {"options": vars(options), "environment": environment(DEVICE), "rows": [r._asdict() for r in rows]}
        print(json.dumps(content, indent=2))
    else:
        heading = ["Work", "Unit", "hf-nullspace", "Baseline", "Its value", "Ratio"]
        print(format_table([heading, *([*row, row.ratio] for row in rows)]), environment(DEVICE), sep="\n\n")


if __name__ == "__main__":
    main()
