import json

import numpy as np
import pytest
from safetensors.torch import load_file

from hf_nullspace import ContinualClassifier, split_tasks
from hf_nullspace.data.sources import load_source
from hf_nullspace.experiment.run import run
from hf_nullspace.recipe_files import load_recipe, shipped_recipes
from tests.support import CIFAR100, QUICK, assert_identical, colours, flags, launch_two, needs_cifar, start

KEYS = {"format_version", "method", "config", "tasks", "accuracy_matrix", "initial_accuracy", "metrics", "zero_shot"}
COSTS = {"seconds", "stored_images", "state_bytes", "peak_memory_bytes", "world_size", "environment"}


@pytest.fixture
def settings(clip, colours_on_disk):
    return QUICK | {"model_name_or_path": clip, "dataset_name": colours_on_disk, "num_tasks": 3, "class_order": 4}


@pytest.fixture
def train(settings, tmp_path):
    def train(folder="out", recipe="cifar100/dmnsp", **overrides):
        return run(load_recipe(recipe, settings | {"output_dir": str(tmp_path / folder)} | overrides))

    return train


def accuracy(classifier, split, candidates):
    """From `predict`, by another route than the run's own evaluation."""
    best = [next(p["label"] for p in row if p["label"] in candidates) for row in classifier.predict(split["image"], 99)]
    return 100 * np.mean(np.array(best) == split.features["label"].int2str(split["label"][:]))


def test_results_agree_with_learning_and_predicting_by_hand(train, clip, colours_on_disk, tmp_path):
    results = train()
    assert json.loads((tmp_path / "out/results.json").read_text()) == results
    assert results.keys() >= KEYS | COSTS
    assert results["seconds"]["total"] > results["seconds"]["train"] + results["seconds"]["eval"] > 0
    tasks = split_tasks(load_source(colours_on_disk), 3, class_order=4)
    names = tasks[0]["train"].features["label"].names
    assert results["tasks"] == [names[:2], names[2:4], names[4:]]

    untrained, classifier = start(clip, "zero_shot"), start(clip)
    for t, task in enumerate(tasks):
        untrained.learn(task), classifier.learn(task)
        assert results["initial_accuracy"][t] == pytest.approx(accuracy(untrained, task["test"], names))
        expected = [accuracy(classifier, old["test"], names) for old in tasks[: t + 1]]
        assert results["accuracy_matrix"][t][: t + 1] == pytest.approx(expected)
    assert results["zero_shot"] == pytest.approx(np.mean([accuracy(untrained, task["test"], names) for task in tasks]))
    assert results["accuracy_matrix"][0][2] is None and results["metrics"]["fwt"] is not None


def test_a_frozen_model_has_no_transfer_and_one_last(train):
    runs = [train(f"out{n}", "cifar100/zero_shot", num_tasks=n, class_order=n) for n in (2, 6)]
    assert [results["metrics"]["fwt"] for results in runs] == [0, 0]
    assert [results["metrics"]["last"] for results in runs] == pytest.approx([runs[0]["zero_shot"]] * 2)


def test_a_vision_only_backbone_has_no_zero_shot(train, checkpoints):
    results = train(recipe="cifar100/soft_nullspace", model_name_or_path=checkpoints["dinov2"])
    assert (results["zero_shot"], results["initial_accuracy"], results["metrics"]["fwt"]) == (None, None, None)
    assert results["metrics"]["last"] == 100


def test_another_method_brings_its_own_defaults(train):
    configs = [train(method, method=method)["config"] for method in ("dmnsp", "soft_nullspace")]
    chosen = [(config["adapter_towers"], config["adapter_bias"], config["min_crop_area"]) for config in configs]
    assert chosen == [(["vision", "text"], True, 0.9), (["vision"], False, 1)]


def test_multitask_has_one_row(train):
    results = train(recipe="cifar100/multitask")
    assert [len(row) for row in results["accuracy_matrix"]] == [3] and len(results["tasks"]) == 3
    assert results["metrics"]["last"] == pytest.approx(np.mean(results["accuracy_matrix"]))
    assert results["metrics"]["bwt"] is None


def test_the_written_recipe_repeats_the_run(train, tmp_path):
    first = train(hub_token="hf_secret", **{"method_args.zeta": "10", "learning_rate": "2e-2"})
    second = run(load_recipe(str(tmp_path / "out/recipe.yaml"), {"output_dir": str(tmp_path / "again")}))
    assert (first["config"]["method_args"]["zeta"], first["config"]["learning_rate"]) == (10, 0.02)
    assert second["config"] == first["config"] | {"output_dir": str(tmp_path / "again")}
    assert_identical(*(load_file(tmp_path / name / "model/adapter_model.safetensors") for name in ("out", "again")))
    assert "hf_secret" not in (tmp_path / "out/recipe.yaml").read_text()


@pytest.mark.parametrize("hook", ["learn", "save_pretrained"])
@pytest.mark.parametrize("task", [0, 1, 2])
def test_a_stopped_run_ends_as_an_unbroken_one(hook, task, train, tmp_path, monkeypatch):
    unbroken, original, calls = train("unbroken"), getattr(ContinualClassifier, hook), []

    def stop(*args, **kwargs):
        calls.append(hook)
        if len(calls) == task + 1:
            raise KeyboardInterrupt
        return original(*args, **kwargs)

    monkeypatch.setattr(ContinualClassifier, hook, stop)
    with pytest.raises(KeyboardInterrupt):
        train()
    resumed = train()

    assert len(calls) == 4  # only the stopped task is repeated
    assert resumed["accuracy_matrix"] == unbroken["accuracy_matrix"] and len(resumed["history"]) == 3
    assert_identical(*(load_file(tmp_path / name / "model/adapter_model.safetensors") for name in ("out", "unbroken")))
    assert train() == resumed and len(calls) == 4


def test_validation_images_come_from_the_training_split(train):
    results = train(validation_per_class=3)
    assert results["test_sizes"] == [6] * 3
    assert [sum(record["images_per_class"].values()) for record in results["history"]] == [10] * 3


def test_two_processes_count_each_test_image_once(train, settings, tmp_path):
    # 23 test images, which two processes cannot share evenly.
    data = colours()
    data["test"] = data["test"].select(range(23))
    data.save_to_disk(tmp_path / "data")
    odd = {"dataset_name": str(tmp_path / "data"), "num_train_epochs": 1, "per_device_train_batch_size": 4}
    process = launch_two("scripts/train.py", "cifar100/dmnsp", *flags(settings | odd), "--output_dir", tmp_path / "two")
    two, one = json.loads((tmp_path / "two/results.json").read_text()), train(**odd)
    assert (two["world_size"], sum(two["test_sizes"])) == (2, 23)
    assert (two["initial_accuracy"], two["zero_shot"]) == (one["initial_accuracy"], one["zero_shot"])
    saved = ContinualClassifier.from_pretrained(tmp_path / "two/model").evaluate(data)
    assert (saved["num_images"], saved["accuracy"]) == (23, pytest.approx(two["metrics"]["last"]))
    assert process.stdout.count("Zero-shot") == 1


@needs_cifar
@pytest.mark.parametrize(
    "name", [name for name in shipped_recipes() if "/" not in name or name.startswith("cifar100/")]
)
def test_each_recipe_on_cifar100_or_digits_runs(name, checkpoints, tmp_path):
    small = {"max_train_per_class": 2, "max_eval_per_class": 1, "num_train_epochs": 1, "output_dir": str(tmp_path)}
    data = {"dataset_name": str(CIFAR100), "max_classes": 20} if name != "quickstart" else {}
    results = run(load_recipe(name, small | data | {"model_name_or_path": checkpoints["siglip"]}))
    assert results["tasks"][0][:2] == {"quickstart": ["0", "1"], "look_alike": ["baby", "girl"]}.get(
        name, ["television", "apple"]
    )
    assert ContinualClassifier.from_pretrained(tmp_path / "model").classes == [
        n for task in results["tasks"] for n in task
    ]
