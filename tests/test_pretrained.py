"""The real SigLIP, which the first run downloads (813 MB)."""

import pytest
import torch
from transformers import AutoModel, AutoProcessor

from hf_nullspace import ContinualClassifier, split_tasks
from hf_nullspace.data.cache import decode
from hf_nullspace.data.sources import load_source
from hf_nullspace.experiment.run import run
from hf_nullspace.recipe_files import load_recipe
from tests.support import CIFAR100, SIGLIP, features_of, needs_cifar

pytestmark = pytest.mark.pretrained


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 0.01), (True, 0.5)])
def test_untrained_adapters_give_siglips_logits(bf16, tolerance):
    images, names = load_source("digits")["test"][:2]["image"], ["seven", "Maple tree", "four"]
    prompts = [f"a bad photo of a {name}." for name in names]
    inputs = AutoProcessor.from_pretrained(SIGLIP)(images, prompts, padding="max_length", return_tensors="pt")
    with torch.no_grad():
        expected = AutoModel.from_pretrained(SIGLIP)(**inputs).logits_per_image

    classifier = ContinualClassifier.from_base(SIGLIP, bf16=bf16)
    preprocessing, backbone = classifier.manifest.preprocessing, classifier.backbone
    head = classifier.state.open_head().with_unseen(backbone.text.embed_names(prompts), backbone.feature_size)
    pixels = decode(images, preprocessing)
    assert (preprocessing(pixels) - inputs["pixel_values"]).abs().mean() * 127.5 < 0.05
    logits = head.scores(features_of(classifier, images))
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)
    alone = head.scores(features_of(classifier, images[1:2]))
    torch.testing.assert_close(alone, logits[1:2], atol=1e-3, rtol=0)


def test_dmnsp_learns_digits(tmp_path):
    small = {
        "method": "dmnsp",
        "image_size": None,
        "class_order": [3, 8, 5, 9],
        "num_tasks": 2,
        "max_train_per_class": 8,
        "max_eval_per_class": 10,
        "per_device_train_batch_size": 4,
        "residual_samples": 0,
        "output_dir": str(tmp_path),
    }
    results = run(load_recipe("quickstart", small))
    assert results["metrics"]["last"] >= results["zero_shot"] + 15


@needs_cifar
def test_a_cifar100_run_leaves_a_model_that_predicts(tmp_path):
    small = {"max_classes": 4, "num_tasks": 2, "max_train_per_class": 2, "max_eval_per_class": 5, "num_train_epochs": 1}
    sources = {"model_name_or_path": SIGLIP, "dataset_name": str(CIFAR100), "output_dir": str(tmp_path)}
    results = run(load_recipe("cifar100/gpcns", small | sources | {"image_size": 128}))
    assert results["metrics"]["last"] > 85

    (apples,) = split_tasks(load_source(CIFAR100), 1, class_order=["apple"], label_column="fine_label")
    predictions = ContinualClassifier.from_pretrained(tmp_path / "model").predict(apples["test"][:3]["img"])
    assert [row[0]["label"] for row in predictions] == ["apple"] * 3
