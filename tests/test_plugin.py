"""Methods from outside the package: the example plug-in, installed with pip, and `register_method`."""

import json
import os
import runpy
import shutil

import pytest
import torch

from hf_nullspace import ContinualClassifier, Rule, UsageError, protect, register_method
from hf_nullspace.registry import METHODS
from hf_nullspace.rules import create_rule
from tests.support import QUICK, ROOT, flags, photo_folder, python, start


@pytest.fixture(autouse=True)
def own_registry():
    before = dict(METHODS)
    yield
    METHODS.clear()
    METHODS.update(before)


def test_the_installed_example_runs_in_learn_train_and_sweep(clip, colours_on_disk, tmp_path):
    source = shutil.copytree(ROOT / "examples/plugin", tmp_path / "source")
    python(
        "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", tmp_path / "site", source
    )
    where = {"cwd": tmp_path, "env": {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(ROOT)])}}
    photo_folder(tmp_path / "photos", {"dog": "red", "cat": "blue"})
    model = flags(QUICK | {"model_name_or_path": clip, "method": "top_k"})
    data = ["--dataset_name", colours_on_disk, "--num_tasks", "2"]
    lines = [
        ["learn", "model", "photos", *model],
        ["train", *model, *data, "--output_dir", "run"],
        ["sweep", "quickstart", *model, *data, "--grid", "method_args.k=3", "--output_dir", "swept"],
    ]
    python("-c", f"from hf_nullspace.cli import main; assert not any(map(main, {lines!r}))", **where)
    listed = json.loads(python("-m", "hf_nullspace", "list", "methods", "--json", **where).stdout)
    assert listed[-1]["name"] == "top_k"
    results = [json.loads(path.read_text())["config"] for path in sorted(tmp_path.rglob("results.json"))]
    assert [(config["method"], config["method_args"]["k"]) for config in results] == [("top_k", 2), ("top_k", 3)]
    with pytest.raises(UsageError, match="'top_k', which is not installed"):
        ContinualClassifier.from_pretrained(tmp_path / "model")


def test_the_example_blocks_what_it_says(clip, tasks, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/plugin")
    runpy.run_path(ROOT / "examples/plugin/hf_nullspace_top_k/__init__.py")
    for base in (clip, "lenet"):
        classifier = start(base, "top_k")
        classifier.learn(tasks[0])
        rule = classifier.state.rule()
        rule.before_task(classifier.backbone)
        before = {name: layer.weight.detach().clone() for name, layer in rule.layers.items()}
        classifier.learn(tasks[1])
        assert before
        for name, weight in before.items():
            change, basis = (rule.layers[name].weight - weight).flatten(1).double(), rule.memory[f"{name}/basis"]
            assert basis.shape[1] == 2 and (change @ basis).norm() < 1e-3 * change.norm()


def test_a_name_is_registered_once():
    assert register_method("mine", Rule) == register_method("mine", Rule)
    with pytest.raises(UsageError, match="named 'gpm' already"):
        register_method("gpm", Rule)


def test_a_rule_object_stands_for_its_name(clip, tasks):
    class Halved(Rule):
        def loss(self, batch, loss_fn):
            return loss_fn(batch) / 2

    classifier = ContinualClassifier.from_base(clip, create_rule("gpcns", {"epsilon": 0.5}))
    assert (classifier.manifest.method, classifier.manifest.method_args["epsilon"]) == ("gpcns", 0.5)
    one_step = {"max_steps": 1, "disable_tqdm": True}
    halved, plain = (ContinualClassifier.from_base(clip, m, **one_step) for m in (Halved(Rule.Config()), "finetune"))
    assert halved.learn(tasks[0]).loss == pytest.approx(plain.learn(tasks[0]).loss / 2)

    layer, rule = torch.nn.Linear(2, 2), create_rule("gpm")
    assert protect(layer, torch.optim.SGD(layer.parameters()), rule).method is rule
