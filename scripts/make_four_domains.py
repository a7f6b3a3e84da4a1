"""Join the first 20 classes of each of several datasets into one, which `num_tasks` then splits at the seams."""

import argparse
from pathlib import Path
from typing import Any

from datasets import ClassLabel, DatasetDict, concatenate_datasets

from hf_nullspace import split_tasks
from hf_nullspace.data.columns import find_image_column
from hf_nullspace.data.sources import load_source

CLASSES, TRAIN_IMAGES, TEST_IMAGES = 20, 25, 30


def first_classes(name: str) -> DatasetDict:
    source = load_source(name)
    splits = {split: source[split] for split in ("train", "test")}
    image = find_image_column(splits["train"].features)
    label = "fine_label" if "fine_label" in splits["train"].features else "label"
    limits: dict[str, Any] = {
        "max_classes": CLASSES,
        "max_train_per_class": TRAIN_IMAGES,
        "max_eval_per_class": TEST_IMAGES,
    }
    (task,) = split_tasks(splits, 1, label_column=label, **limits)
    return task.rename_columns({image: "image", label: "class"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", help="Hub ids or local copies")
    parser.add_argument("--output_dir", type=Path, default=Path("data/four_domains"))
    options = parser.parse_args()
    parts = {Path(name).name: first_classes(name) for name in options.datasets}
    names = [f"{name} ({source})" for source, part in parts.items() for name in part["train"].features["class"].names]
    for split in ("train", "test"):
        joined = concatenate_datasets([part[split].select_columns("image") for part in parts.values()])
        labels = [
            CLASSES * index + label for index, part in enumerate(parts.values()) for label in part[split]["class"]
        ]
        joined = joined.add_column("label", labels, feature=ClassLabel(names=names))
        joined.to_parquet(options.output_dir / "data" / f"{split}-00000-of-00001.parquet")


if __name__ == "__main__":
    main()
