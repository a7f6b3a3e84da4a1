import json

import pytest

from hf_nullspace.backbones.checkpoint import Checkpoint
from hf_nullspace.cli import main
from hf_nullspace.cli.parser import parse_settings
from hf_nullspace.registry import METHODS
from tests.support import QUICK, flags, python


@pytest.fixture
def settings(clip, colours_on_disk, tmp_path):
    return QUICK | {
        "model_name_or_path": clip,
        "dataset_name": colours_on_disk,
        "num_tasks": 2,
        "method": "dmnsp",
        "output_dir": tmp_path / "out",
    }


def test_flags():
    words = ["a.yaml", "--bf16", "--seed=3", "--max-steps", "-1", "--adapter_towers", "vision", "text"]
    assert parse_settings(words) == (
        ["a.yaml"],
        {"bf16": True, "seed": "3", "max_steps": "-1", "adapter_towers": ["vision", "text"]},
    )
    assert parse_settings(["--prompt", "a {}"]) == ([], {"prompt": "a {}"})


def test_list(capsys):
    assert main(["list", "methods", "--json"]) == 0
    assert [entry["name"] for entry in json.loads(capsys.readouterr().out)] == list(METHODS)
    assert main(["list", "recipes"]) == 0
    assert {"quickstart", "cifar100/dmnsp"} <= {line.split()[0] for line in capsys.readouterr().out.splitlines()}


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"], ["list", "recipes"], ["sweep", "--help"]])
def test_help_and_list_import_nothing_heavy(words):
    process = python("-X", "importtime", "-m", "hf_nullspace", *words)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.stdout and "yaml" in imported
    assert not imported & {"torch", "transformers", "datasets", "numpy", "pydantic"}


def test_train_prints_the_table_on_stdout_and_progress_on_stderr(settings):
    process = python(
        "-m", "hf_nullspace", "train", *flags(settings | {"disable_tqdm": False}), env={"WANDB_MODE": "offline"}
    )
    last = json.loads((settings["output_dir"] / "results.json").read_text())["metrics"]["last"]
    assert process.stdout.startswith("Tasks") and f"{last:.2f}" in process.stdout
    assert " left" not in process.stderr and "it/s" not in process.stderr and "Task 2 of 2" in process.stderr
    assert "leaked" not in process.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"learning_rate": "fast"}, "learning_rate='fast'"),
        ({"optim": "adamz"}, "adamz"),
        ({"lr_scheduler_type": "cosin"}, "cosin"),
        ({"report_to": "wanbd"}, "wanbd"),
        ({"method": "dmsnp"}, "Did you mean 'dmnsp'"),
        ({"method_args.zetta": 1}, "Did you mean 'zeta'"),
        ({"method_args.p": 5}, "for 5% write 0.05"),
        ({"model_name_or_path": "./absent"}, "model folder './absent' does not exist"),
        ({"model_name_or_path": "not a model"}, "Cannot load the model 'not a model'"),
        ({"dataset_name": "./absent"}, "dataset folder './absent' does not exist"),
        ({"dataset_name": "not a dataset"}, "Cannot load the dataset 'not a dataset'"),
        ({"label_column": "lable"}, "Did you mean 'label'"),
        ({"image_column": "label"}, "image_column='label' is a column of"),
        ({"test_split": "tset"}, "Unknown test_split 'tset'"),
        ({"expected_classes": 100}, "expected_classes=100"),
        ({"num_tasks": 7}, "more than the 6 classes"),
    ],
    ids=str,
)
def test_a_mistake_is_named_before_any_weights_load(change, message, settings, capsys, monkeypatch):
    monkeypatch.delattr(Checkpoint, "load_model")
    assert main(["train", *flags(settings | change)]) == 2
    output = capsys.readouterr()
    assert message in output.err and not output.out
    assert not settings["output_dir"].exists()


def test_other_settings_or_other_files_in_the_output_dir_are_refused(settings, tmp_path, capsys):
    assert main(["train", *flags(settings)]) == 0
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    assert main(["train", *flags(settings | {"method_args.zeta": 3, "seed": 5})]) == 2
    error = capsys.readouterr().err
    assert "seed: 32 before, 5 now" in error and "method_args.zeta: 30.0 before, 3.0 now" in error
    assert main(["train", *flags(settings | {"output_dir": tmp_path})]) == 2
    assert "neither empty nor an earlier run" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("chosen", [False, True])
def test_accelerate_launch_uses_all_cores_unless_told_otherwise(chosen, settings, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    options = ["--num_cpu_threads_per_process", 1] if chosen else []
    python("-m", "accelerate.commands.launch", *options, "-m", "hf_nullspace", "train", *flags(settings))
    threads = json.loads((settings["output_dir"] / "results.json").read_text())["environment"]["threads"]
    assert threads == (1 if chosen else int(python("-c", "import torch; print(torch.get_num_threads())").stdout))
