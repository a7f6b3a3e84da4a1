import json

from hf_nullspace.experiment.run import run
from hf_nullspace.recipe_files import load_recipe
from tests.support import CIFAR100, needs_cifar, python


@needs_cifar
def test_the_projection_acts_on_real_images(checkpoints):
    options = ["--model_name_or_path", checkpoints["siglip"], "--dataset_name", CIFAR100, "--json"]
    table = json.loads(python("scripts/measure_projection.py", *options).stdout)
    assert table["finetune"]["dmnsp"] > 0.05 and table["finetune"]["gpcns"] > 0.05
    assert table["dmnsp, scope: single, project: update"]["dmnsp"] < 1e-4
    assert table["gpcns"]["gpcns"] < 1e-4 < table["gpcns, project: gradient"]["gpcns"]
    assert all(row["norm"] > 0.01 for row in table.values())


def test_the_benchmark_measures_all_three(clip):
    options = ["--model_name_or_path", clip, "--rounds", 1, "--steps", 1, "--json"]
    rounds = json.loads(python("scripts/benchmark.py", *options).stdout)["rounds"]
    assert list(rounds) == ["float32", "stock_bf16", "hf_nullspace"]
    assert all(measurement["train"] > 0 and measurement["eval"] > 0 for (measurement,) in rounds.values())


def test_the_few_shot_comparison_has_all_contenders(clip):
    options = ["--model_name_or_path", clip, "--sequences", "digits", "--seeds", 1]
    heading, row = python("scripts/compare_few_shot.py", *options).stdout.splitlines()
    zero_shot, frozen, _, default = map(float, row.split()[1:])
    assert heading.endswith("soft_nullspace") and default == frozen > zero_shot + 20


@needs_cifar
def test_the_conv_benchmark_measures_both_ways():
    options = ["--dataset_name", CIFAR100, "--max_train_per_class", 5, "--epochs", 1, "--json"]
    seconds = json.loads(python("scripts/benchmark_conv.py", *options).stdout)["seconds"]
    assert list(seconds) == ["authors", "hf_nullspace"] and min(seconds.values()) > 0


def test_the_frozen_benchmark_extrapolates_from_a_run(clip, tmp_path):
    run(load_recipe("quickstart", {"model_name_or_path": clip, "method": "rapf", "output_dir": str(tmp_path)}))
    method, cached, _, in_loop, _ = python("scripts/benchmark_frozen.py", tmp_path).stdout.splitlines()[1].split()
    assert method == "rapf" and float(in_loop) > float(cached)
