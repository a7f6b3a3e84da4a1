"""Runs that are killed, that overlap, and that span machines."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from hf_nullspace.experiment.run import run
from hf_nullspace.recipe_files import load_recipe
from tests.support import QUICK, assert_identical, flags, free_port, launch, python


@pytest.fixture
def settings(clip, colours_on_disk):
    return QUICK | {"model_name_or_path": clip, "dataset_name": colours_on_disk, "num_tasks": 3, "class_order": 0}


def outcome(folder):
    results = json.loads((folder / "results.json").read_text())
    return results, load_file(folder / "model/adapter_model.safetensors")


def test_a_run_killed_at_any_moment_ends_as_an_unbroken_one(settings, tmp_path):
    python("-m", "tests.killer", tmp_path, 8, "train", "cifar100/dmnsp", *flags(settings))
    expected, weights = outcome(tmp_path / "unbroken")
    folders = list(tmp_path.glob("killed-*"))
    assert len(folders) == 8
    for folder in folders:
        results, own = outcome(folder)
        assert (results["accuracy_matrix"], results["residuals"]) == (
            expected["accuracy_matrix"],
            expected["residuals"],
        )
        assert_identical(own, weights)
        assert (folder / "report.html").is_file()


def test_two_runs_in_one_folder_take_turns(settings, tmp_path):
    words = ["-m", "hf_nullspace", "train", "cifar100/dmnsp", *flags(settings), "--output_dir", tmp_path / "out"]
    with ThreadPoolExecutor(2) as pool:
        processes = list(pool.map(lambda _: python(*words), range(2)))
    assert sorted("already finished" in process.stderr for process in processes) == [False, True]


def test_two_machines_match_one_process(settings, tmp_path):
    exact, port = {"bf16": False, "adapter_dropout": 0, "min_crop_area": 1, "learning_rate": 1e-3}, free_port()

    def machine(rank):  # each has a folder of its own, as without a shared disk
        own = settings | exact | {"per_device_train_batch_size": 4, "output_dir": tmp_path / str(rank)}
        return launch(
            "two_machines", "--machine_rank", rank, "scripts/train.py", "cifar100/gpcns", *flags(own), port=port
        )

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(machine, range(2))
    results, weights = outcome(tmp_path / "0")
    alone = run(load_recipe("cifar100/gpcns", settings | exact | {"output_dir": str(tmp_path / "alone")}))
    assert (results["world_size"], results["accuracy_matrix"]) == (2, alone["accuracy_matrix"])
    assert max((weights[name] - tensor).abs().max() for name, tensor in outcome(tmp_path / "alone")[1].items()) < 1e-3
    assert "Zero-shot" in first.stdout and not second.stdout and not any((tmp_path / "1").iterdir())
