"""How well a saved CLIP or SigLIP classifier's backbone still names classes that it was never taught.

It prints the accuracy by the classes' names alone, on a dataset's test images, before and after the model's training.
"""

import argparse

import torch

from hf_nullspace import ContinualClassifier, split_tasks
from hf_nullspace.data.columns import find_image_column, find_label_column
from hf_nullspace.data.sources import load_source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model folder")
    parser.add_argument("dataset", help="a Hub id or a local copy")
    parser.add_argument("--max_classes", type=int)
    parser.add_argument("--max_eval_per_class", type=int)
    options = parser.parse_args()
    (task,) = split_tasks(
        load_source(options.dataset), 1, max_classes=options.max_classes, max_eval_per_class=options.max_eval_per_class
    )
    test = task["test"]
    label, images = find_label_column(test.features), test[find_image_column(test.features)][:]
    trained = ContinualClassifier.from_pretrained(options.model)
    base, settings = trained.manifest.base_model, trained.manifest.model
    untrained = ContinualClassifier.from_base(
        base.name_or_path, "zero_shot", None, base.revision, prompt=settings.prompt, image_size=settings.image_size
    )
    for name, backbone in {"before": untrained.backbone, "after": trained.backbone}.items():
        assert backbone.text, "The model has no text tower."
        names = backbone.text.embed_names(backbone.prompts_with([], test.features[label].names))
        z_ND = torch.nn.functional.normalize(backbone.read(images).features()[:, : backbone.size].cpu())
        print(f"{name}: {100 * (names(z_ND).argmax(1) == torch.tensor(test[label][:])).double().mean():.1f}")


if __name__ == "__main__":
    main()
