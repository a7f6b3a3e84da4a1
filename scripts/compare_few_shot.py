"""Compare the default method with doing nothing clever, on sequences of few images.

The table has the Last accuracy on test images, as the mean over seeds. A seed draws the training images and the
training's randomness; the test images are fixed.
"""

import argparse
import json
import statistics
import sys
from typing import Any

import torch
from datasets import DatasetDict, concatenate_datasets

from hf_nullspace import ContinualClassifier, split_tasks
from hf_nullspace.data.columns import find_image_column, find_label_column
from hf_nullspace.data.sources import load_source
from hf_nullspace.recipe_files import load_recipe
from hf_nullspace.registry import DEFAULT_CHECKPOINT
from hf_nullspace.reporting.tables import format_table

ORDER = load_recipe("cifar100/dmnsp").values["class_order"]
ALIKE = ["baby", "girl", "man", "maple_tree", "oak_tree", "boy", "woman", "pine_tree", "willow_tree", "palm_tree"]
TEST_IMAGES = 400

# Name: classes, tasks, training images a class.
SEQUENCES: dict[str, tuple[list[Any], int, int]] = {
    "digits": (list(range(10)), 5, 16),
    "1 image": (ORDER[:20], 4, 1),
    "5 images": (ORDER[:20], 4, 5),
    "30 images": (ORDER[20:30], 2, 30),
    "look-alike classes": (ALIKE, 2, 10),
    "meaningless names": (ORDER[30:40], 2, 5),
    "one class a task": (ORDER[40:50], 10, 5),
}
CONTENDERS: dict[str, dict[str, Any]] = {
    "zero_shot": {"method": "zero_shot"},
    "frozen head": {"method": "nullspace_lora", "num_train_epochs": 0},
    "dmnsp": {"method": "dmnsp", "per_device_train_batch_size": 8, "warmup_steps": 0.2},
    "nullspace_lora": {"method": "nullspace_lora"},
}


def load_tasks(sequence: str, cifar100: str, seed: int) -> list[DatasetDict]:
    classes, num_tasks, images = SEQUENCES[sequence]
    dataset, column = (
        (load_source("digits"), "label") if sequence == "digits" else (load_source(cifar100), "fine_label")
    )
    names = dataset["train"].features[column].names
    return split_tasks(
        dataset,
        num_tasks,
        class_order=classes,
        max_train_per_class=images,
        max_eval_per_class=TEST_IMAGES // len(classes),
        label_column=column,
        rename_classes={name: f"sku-{1000 + i}" for i, name in enumerate(names) if sequence == "meaningless names"},
        seed=seed,
    )


def compare(sequence: str, options: argparse.Namespace) -> list[float]:
    """Each contender's mean accuracy."""
    test = concatenate_datasets([task["test"] for task in load_tasks(sequence, options.cifar100, 0)])
    images, labels = test[find_image_column(test.features)][:], torch.tensor(test[find_label_column(test.features)][:])
    untrained: dict[int, torch.Tensor] = {}  # by their width, the test features of any model that did not train

    def accuracy(contender: str, seed: int) -> float:
        settings = {**CONTENDERS[contender], "seed": seed, "disable_tqdm": True}
        classifier = ContinualClassifier.from_base(options.model_name_or_path, **settings)
        steps = sum(classifier.learn(task, assess=False).steps for task in load_tasks(sequence, options.cifar100, seed))
        backbone, known = classifier.backbone, {} if steps else untrained
        if backbone.feature_size not in known:
            known[backbone.feature_size] = backbone.read(images).features()
        result = 100 * float(
            (classifier.state.open_head().scores(known[backbone.feature_size]).cpu().argmax(1) == labels)
            .double()
            .mean()
        )
        print(json.dumps([sequence, contender, seed, result]), file=sys.stderr, flush=True)
        return result

    return [statistics.fmean(accuracy(name, seed) for seed in range(options.seeds)) for name in options.contenders]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model_name_or_path", default=DEFAULT_CHECKPOINT)
    parser.add_argument("--cifar100", default="uoft-cs/cifar100", help="a Hub id or a local copy")
    parser.add_argument("--sequences", nargs="+", default=list(SEQUENCES), choices=SEQUENCES)
    parser.add_argument("--contenders", nargs="+", default=list(CONTENDERS), choices=CONTENDERS)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    rows = [[sequence, *compare(sequence, options)] for sequence in options.sequences]
    print(format_table([["Sequence", *options.contenders], *rows]))


if __name__ == "__main__":
    main()
