"""Show that the projection acts: how much of a second task's weight change lies along the protected directions.

Every variant learns the same two tasks from the same seed, so all are alike after the first. The table gives
‖ΔW U‖ / ‖ΔW‖ over all vision adapters, for the directions U that `dmnsp` and `gpcns` take from that first task.
"""

import argparse
import json
import math
from typing import Any

from torch import Tensor

from hf_nullspace import ContinualClassifier, split_tasks
from hf_nullspace.data.sources import load_source
from hf_nullspace.registry import DEFAULT_CHECKPOINT
from hf_nullspace.reporting.tables import format_table
from hf_nullspace.rules.dmnsp import DMNSP
from hf_nullspace.rules.gpcns import GPCNS
from hf_nullspace.rules.layers import LayerChoice

VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "finetune": ("finetune", {}),
    "dmnsp": ("dmnsp", {}),
    "dmnsp, project: update": ("dmnsp", {"project": "update"}),
    "dmnsp, scope: single, project: update": ("dmnsp", {"scope": "single", "project": "update"}),
    "gpcns, project: gradient": ("gpcns", {"project": "gradient"}),
    "gpcns": ("gpcns", {}),
}

# For each layer, its basis and whether that acts on the layer's outputs.
Directions = dict[str, tuple[Tensor, bool]]


def vision_weights(classifier: ContinualClassifier) -> dict[str, Tensor]:
    return {
        name: layer.weight.detach().cpu().double() for name, layer in LayerChoice().layers(classifier.backbone).items()
    }


def protected_directions(classifier: ContinualClassifier) -> Directions:
    method = classifier.state.rule()
    method.before_task(classifier.backbone)
    if isinstance(method, GPCNS):
        return {name: (operator.basis_IK, False) for name, operator in method.operators().items()}
    assert isinstance(method, DMNSP)
    return {
        f"{name}.nullspace_{part}.default": (method.principal_directions(name)[0].double(), part == "up")
        for name in method.up
        for part in ("down", "up")
    }


def share_along(changes: dict[str, Tensor], directions: Directions) -> float:
    along = [(changes[name].mT if outputs else changes[name]) @ U for name, (U, outputs) in directions.items()]
    return math.hypot(*(part.norm() for part in along)) / math.hypot(*(changes[name].norm() for name in directions))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model_name_or_path", default=DEFAULT_CHECKPOINT)
    parser.add_argument("--dataset_name", default="uoft-cs/cifar100")
    parser.add_argument("--label_column", default="fine_label")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    dataset = {"train": load_source(options.dataset_name)["train"]}
    first, second = split_tasks(dataset, 2, max_classes=10, max_train_per_class=16, label_column=options.label_column)
    settings: dict[str, Any] = {"per_device_train_batch_size": 16, "num_train_epochs": 2, "warmup_steps": 0.2}
    changes, directions = {}, {}
    for variant, (method, method_args) in VARIANTS.items():
        classifier = ContinualClassifier.from_base(options.model_name_or_path, method, method_args, **settings)
        classifier.learn(first, assess=False)
        if variant in ("dmnsp", "gpcns"):
            directions[variant] = protected_directions(classifier)
        before = vision_weights(classifier)
        classifier.learn(second, assess=False)
        changes[variant] = {name: weight - before[name] for name, weight in vision_weights(classifier).items()}

    table = {
        variant: {
            "norm": math.hypot(*(part.norm() for part in change.values())),
            **{method: share_along(change, bases) for method, bases in directions.items()},
        }
        for variant, change in changes.items()
    }
    rows = [[variant, *(f"{value:.3g}" for value in row.values())] for variant, row in table.items()]
    heading = ["Variant", "Size of the change", "Share along dmnsp's", "Share along gpcns's"]
    print(json.dumps(table, indent=2) if options.json else format_table([heading, *rows]))


if __name__ == "__main__":
    main()
