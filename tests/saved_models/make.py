"""Writes the archive of the present format: `python -m tests.saved_models.make`. Never replace a committed one."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from hf_nullspace.backbones.checkpoint import BUNDLED_BASE
from hf_nullspace.classifier.model_files import FORMAT_VERSION
from hf_nullspace.classifier.storage import write_model
from tests.support import ON_PRETRAINED, colour_tasks, save_tiny_checkpoint, scores, start, task_of

SMALL = {"adapter_layers": [1], "adapter_bottleneck": 2}


def compressible(tensor):
    """A conv net has a million weights. These repeat."""
    values = tensor.flatten()[:101]
    return values.repeat(tensor.numel() // len(values) + 1)[: tensor.numel()].view_as(tensor).clone()


def write(folder):
    clip, tasks, expected = save_tiny_checkpoint("clip", folder / "base"), colour_tasks(), {}
    images = [task["test"][0]["image"] for task in tasks]
    for method, base in [*((method, clip) for method in ON_PRETRAINED), ("agem", "resnet18")]:
        method_args = {"features": 64} if method == "ranpac" else {}
        classifier = start(base, method, method_args, bf16=False, max_steps=2, **SMALL if base == clip else {})
        for task in tasks[:2]:
            classifier.learn(task["train"].select(range(4)))
        state = classifier.state
        if state.manifest.head.needs_task:
            state = replace(state, weights={key: compressible(t) for key, t in state.weights.items()})
            classifier.backbone.load_weights(state.weights)
        else:  # no path of the machine that made it
            unplaced = replace(state.manifest.base_model, name_or_path=BUNDLED_BASE)
            state = replace(state, manifest=replace(state.manifest, base_model=unplaced))
        write_model(folder / method, state)
        expected[method] = scores(classifier, images, task_of(classifier, 1)).tolist()
    for index, image in enumerate(images):
        image.save(folder / f"{index}.png")
    (folder / "scores.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        write(Path(scratch))
        shutil.make_archive(Path(__file__).with_name(f"format_{FORMAT_VERSION}"), "xztar", scratch)
