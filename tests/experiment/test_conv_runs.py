import json

import numpy as np
import pytest
from datasets import ClassLabel, Dataset, Features, Image
from safetensors.torch import load_file

from hf_nullspace import ContinualClassifier, split_tasks
from hf_nullspace.data.sources import load_source
from hf_nullspace.experiment.run import run
from hf_nullspace.recipe_files import load_recipe
from hf_nullspace.reporting.tables import closing_table
from tests.support import CIFAR100, QUICK_CONV, assert_identical, colour_image, flags, launch_two, needs_cifar


@pytest.fixture
def settings(colours_on_disk):
    return QUICK_CONV | {"dataset_name": colours_on_disk, "num_tasks": 3}


@pytest.fixture
def train(settings, tmp_path):
    def train(recipe, folder="out", **overrides):
        return run(load_recipe(recipe, settings | {"output_dir": str(tmp_path / folder)} | overrides))

    return train


@needs_cifar
def test_the_saved_models_accuracy_stands_beside_that_with_batch_statistics(train, tmp_path):
    small = {"max_classes": 10, "num_tasks": 2, "max_train_per_class": 8, "max_eval_per_class": 13}
    results = train("split_cifar100/gpcns", dataset_name=str(CIFAR100), **small)
    classifier = ContinualClassifier.from_pretrained(tmp_path / "out/model")
    tasks = split_tasks(load_source(CIFAR100), label_column="fine_label", **small)
    by_hand = [classifier.evaluate(task)["accuracy"] for task in tasks]

    assert results["tasks"][0][:2] == ["apple", "aquarium_fish"]
    assert results["history"][-1]["saved_model_accuracy"] == pytest.approx(by_hand)
    assert results["saved_model_metrics"]["acc"] == pytest.approx(np.mean(by_hand))
    assert classifier.manifest.results[0].accuracy == pytest.approx(np.mean(by_hand))
    assert results["accuracy_matrix"] != [record["saved_model_accuracy"] for record in results["history"]]
    assert (results["zero_shot"], results["initial_accuracy"], results["accuracy_matrix"][0][1]) == (None, None, None)
    assert "with batch statistics" in closing_table(results) and "the saved model" in closing_table(results)


def test_multitask_learns_all_heads_at_once(train, tmp_path):
    results = train("split_cifar100/multitask", num_train_epochs=4, eval_batch_statistics=False)
    assert len(results["accuracy_matrix"]) == 1 and results["metrics"] == results["saved_model_metrics"]
    assert results["metrics"]["acc"] > 90 and results["metrics"]["bwt"] is None
    assert ContinualClassifier.from_pretrained(tmp_path / "out/model").tasks == results["tasks"]
    assert train("split_cifar100/multitask", num_train_epochs=4, eval_batch_statistics=False) == results


def test_a_stopped_run_ends_as_an_unbroken_one(train, tmp_path, monkeypatch):
    unbroken, learn = train("split_cifar100/er_res", "unbroken"), ContinualClassifier.learn
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ContinualClassifier, "learn", lambda self, *a, **k: 1 / 0 if self.tasks else learn(self, *a, **k))
        train("split_cifar100/er_res")
    resumed = train("split_cifar100/er_res")
    assert resumed["accuracy_matrix"] == unbroken["accuracy_matrix"] and resumed["stored_images"] == 48
    assert_identical(*(load_file(tmp_path / name / "model/model.safetensors") for name in ("out", "unbroken")))


def test_two_processes_validate_and_count_each_test_image_once(settings, tmp_path):
    options = settings | {"output_dir": tmp_path, "validation_share": 0.2, "num_tasks": 2}
    launch_two("scripts/train.py", "split_cifar100/sgp+gpcns", *flags(options))
    results = json.loads((tmp_path / "results.json").read_text())
    classifier = ContinualClassifier.from_pretrained(tmp_path / "model")
    assert (results["world_size"], results["test_sizes"]) == (2, [15, 15])
    assert results["saved_model_metrics"]["last"] == pytest.approx(
        classifier.evaluate(settings["dataset_name"])["accuracy"]
    )


@needs_cifar
def test_superclass_tasks_are_the_coarse_labels():
    test = load_source(CIFAR100)["test"].with_format("numpy", columns=["fine_label", "coarse_label"])[:]
    groups = [np.unique(test["fine_label"][test["coarse_label"] == coarse]).tolist() for coarse in range(20)]
    assert np.reshape(load_recipe("cifar100_superclass/gpcns").values["class_order"], (20, 5)).tolist() == groups


@needs_cifar
def test_scrambled_pixels_are_a_named_setting(train, tmp_path):
    small = {"dataset_name": str(CIFAR100), "max_classes": 10, "num_tasks": 2, "max_train_per_class": 4}
    true = train("cifar100_superclass/gpcns", "true", max_eval_per_class=20, **small)
    scrambled = train("cifar100_superclass/gpcns", max_eval_per_class=20, scramble_pixels=True, **small)
    assert true["tasks"][0] == ["beaver", "dolphin", "otter", "seal", "whale"] and not true["config"]["scramble_pixels"]
    assert true["accuracy_matrix"] != scrambled["accuracy_matrix"]
    assert ContinualClassifier.from_pretrained(tmp_path / "out/model").backbone.trunk.scramble


def test_miniimagenet_runs_on_a_stand_in_with_the_hubs_columns(train, tmp_path):
    rng, names = np.random.default_rng(0), [f"n{1532829 + 1000 * n:08}" for n in range(100)]
    features = Features({"image": Image(), "label": ClassLabel(names=names)})
    for split in ("train", "validation", "test"):
        labels = list(range(100)) * (1 if split == "validation" else 2)
        images = [colour_image("red", rng, rng.integers(20, 120, 2)) for _ in labels]
        Dataset.from_dict({"image": images, "label": labels}, features).to_parquet(
            tmp_path / f"mini/data/{split}.parquet"
        )
    results = train("split_miniimagenet/gpcns", dataset_name=str(tmp_path / "mini"), max_classes=10, num_tasks=2)
    words = load_recipe("split_miniimagenet/gpcns").values["wordnet_names"]
    assert results["tasks"] == [[words[n] for n in ids] for ids in ([61, 49, 86, 78, 5], [91, 81, 82, 89, 18])]
    assert results["test_sizes"] == [5, 5] and len(results["history"][-1]["method"]["protected_directions"]) == 20
