"""What the feature cache saves a run of `rapf`, `clap4clip` or `proof`.

Give it runs that found their features cached. It times the backbone on a few batches, and adds one forward pass for
each image of each training step to the run's own time. That is a lower bound on a run with the backbone in the loop:
it counts no decoding and no evaluation, and the backbone is this package's fast one.
"""

import argparse
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from hf_nullspace import ContinualClassifier
from hf_nullspace.backbones.images import Images
from hf_nullspace.experiment.results import read_results
from hf_nullspace.reporting.tables import format_table


def images_per_second(model: Path, count: int) -> float:
    classifier = ContinualClassifier.from_pretrained(model)
    pixels = torch.randint(256, (count, *classifier.manifest.preprocessing.size, 3), dtype=torch.uint8)
    images = Images(classifier.backbone, [""] * count, pixels=pixels)
    images.features(torch.arange(min(count, 8))).cpu()
    start = perf_counter()
    images.features().cpu()
    return count / (perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="OUTPUT_DIR")
    parser.add_argument("--images", type=int, default=2048 if torch.cuda.is_available() else 128)
    options = parser.parse_args()

    rows: list[list[Any]] = [["Method", "Cached, s", "Backbone, images/s", "In the loop, s", "Times as fast"]]
    for run in options.runs:
        results, rate = read_results(run), images_per_second(run / "model", options.images)
        cached = results["seconds"]["total"]
        in_loop = cached + sum(record["steps"] * record["batch_size"] for record in results["history"]) / rate
        rows.append([results["method"], cached, rate, in_loop, in_loop / cached])
    print(format_table(rows))


if __name__ == "__main__":
    main()
