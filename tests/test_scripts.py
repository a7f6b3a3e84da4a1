import json
import runpy

import pytest

from hf_nullspace.experiment.run import run
from hf_nullspace.recipe_files import load_recipe
from tests.support import CIFAR100, ROOT, flags, needs_cifar, python


@pytest.fixture
def script(monkeypatch, capsys):
    """Runs one in this process, and returns what it prints."""

    def output(name, *words):
        monkeypatch.setattr("sys.argv", [name, *map(str, words)])
        capsys.readouterr()
        runpy.run_path(str(ROOT / "scripts" / name), run_name="__main__")
        return capsys.readouterr().out

    return output


@needs_cifar
def test_the_projection_acts_on_real_images(script, checkpoints):
    options = ["--model_name_or_path", checkpoints["siglip"], "--dataset_name", CIFAR100, "--json"]
    table = json.loads(script("measure_projection.py", *options))
    assert table["finetune"]["dmnsp"] > 0.05 and table["finetune"]["gpcns"] > 0.05
    assert table["dmnsp, scope: single, project: update"]["dmnsp"] < 1e-4
    assert table["gpcns"]["gpcns"] < 1e-4 < table["gpcns, project: gradient"]["gpcns"]
    assert all(row["norm"] > 0.01 for row in table.values())


@needs_cifar
def test_the_benchmark_gives_each_row_a_baseline(clip):
    sizes = {"rounds": 1, "steps": 1, "batch_size": 4, "task_images": 40}
    options = flags(sizes | {"model_name_or_path": clip, "dataset_name": CIFAR100})
    # The other parts start dozens of processes, or train every conv method.
    parts = ["steps", "adapter_methods", "between_tasks", "conv"]
    rows = json.loads(python("scripts/benchmark.py", *options, "--json", "--parts", *parts).stdout)["rows"]
    assert {row["baseline"] for row in rows} >= {"stock PEFT", "`pipeline`", "`finetune`", "the authors' way"}
    assert all(row["value"] > 0 and row["baseline_value"] > 0 for row in rows)


def test_the_few_shot_comparison_has_all_contenders(script, clip):
    options = ["--model_name_or_path", clip, "--sequences", "digits", "--seeds", 1]
    heading, row = script("compare_few_shot.py", *options).splitlines()
    zero_shot, frozen, _, default = map(float, row.split()[1:])
    assert heading.endswith("nullspace_lora") and default == frozen > zero_shot + 20


def test_an_untrained_backbone_keeps_its_zero_shot_accuracy(script, model, colours_on_disk):
    before, after = script("measure_zero_shot.py", model, colours_on_disk).splitlines()
    assert before.startswith("before: ") and after == before.replace("before", "after")


def test_the_frozen_benchmark_extrapolates_from_a_run(script, clip, tmp_path):
    run(load_recipe("quickstart", {"model_name_or_path": clip, "method": "rapf", "output_dir": str(tmp_path)}))
    method, cached, _, in_loop, _ = script("benchmark_frozen.py", tmp_path).splitlines()[1].split()
    assert method == "rapf" and float(in_loop) > float(cached)
