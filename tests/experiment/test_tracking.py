import json
import struct

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from hf_nullspace.cli.parser import parse_command
from hf_nullspace.experiment.plan import make_plan
from hf_nullspace.recipe_files import load_recipe
from hf_nullspace.settings import load_yaml
from tests.support import QUICK, ROOT, flags, python

# Stops a run as its third task begins, starts it again, and then runs another seed of a method with no steps.
# W&B names each start's folder by the second, so the pauses keep the folders apart and in order.
THREE_STARTS = """
import sys, time
from hf_nullspace import ContinualClassifier
from hf_nullspace.cli import main
learn = ContinualClassifier.learn
def stop(self, *args, **kwargs):
    if len(self.tasks) == 2:
        raise KeyboardInterrupt
    return learn(self, *args, **kwargs)
ContinualClassifier.learn = stop
assert main([*sys.argv[1:], "--output_dir", "out"]) == 130
time.sleep(1)
ContinualClassifier.learn = learn
assert main([*sys.argv[1:], "--output_dir", "out"]) == 0
time.sleep(1)
assert main([*sys.argv[1:], "--output_dir", "other", "--seed", "1"]) == 0
"""


def records(folder):
    """W&B's file is a LevelDB log: after a header, blocks of 32 KiB that hold whole records or parts of them."""
    (path,) = folder.glob("*.wandb")
    content, at, parts = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        parts, at = parts + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""
        at += -at % 32768 if -at % 32768 < 7 else 0


def logged(folder):
    rows = [record.history.item for record in records(folder) if record.HasField("history")]
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in rows]


@pytest.fixture
def settings(clip, colours_on_disk):
    return QUICK | {"model_name_or_path": clip, "dataset_name": colours_on_disk, "num_tasks": 3, "class_order": 0}


def test_wandb_and_tensorboard_get_every_point_on_one_axis_across_a_resume(settings, tmp_path):
    places = dict.fromkeys(["WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"], str(tmp_path))
    env = places | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    words = ["train", "cifar100/gpcns", *flags(settings), "--logging_steps", 1, "--report_to", "wandb", "tensorboard"]
    python("-c", THREE_STARTS, *words, cwd=tmp_path, env=env)
    results, folders = json.loads((tmp_path / "out/results.json").read_text()), sorted(tmp_path.glob("wandb/offline-*"))

    first, resumed, other = (next(record.run for record in records(f) if record.HasField("run")) for f in folders)
    assert first.run_id == resumed.run_id != other.run_id and first.run_group == other.run_group
    assert {item.key: item.value_json for item in first.config.update}["method"] == '"gpcns"'
    rows = logged(folders[0]) + logged(folders[1])
    losses = {row["step"]: row["train/loss"] for row in rows if "train/loss" in row}
    assert list(losses) == [1, 2, 3, 4, 6, 7, 8, 9, 11, 12, 13, 14]
    tasks = [row for row in rows if "eval/last" in row]
    assert [(row["step"], row["eval/tasks"]) for row in tasks] == [(5, 1), (10, 2), (15, 3)]
    assert tasks[-1]["eval/bwt"] == pytest.approx(results["metrics"]["bwt"])
    sizes = results["history"][-1]["method"]["protected_directions"]
    assert {name: tasks[-1][f"eval/subspace/{name}"] for name in sizes} == sizes
    assert {"plots/curves", "plots/matrix", "accuracy_matrix"} <= rows[-1].keys()
    (table,) = folders[1].rglob("accuracy_matrix*.json")
    assert json.loads(table.read_text())["data"] == results["accuracy_matrix"]

    boards = [EventAccumulator(str(path)).Reload() for path in sorted((tmp_path / "out").rglob("events.*"))]
    points = {
        tag: {e.step: e.value for board in boards for e in board.Scalars(tag)} for tag in ("train/loss", "eval/last")
    }
    assert points["train/loss"] == pytest.approx(losses)
    assert points["eval/last"] == pytest.approx({row["step"]: row["eval/last"] for row in tasks})


def test_unasked_wandb_is_not_imported_and_nothing_leaves_the_machine(settings, tmp_path):
    program = """
import sys
seen = []
sys.addaudithook(lambda event, args: event in ("socket.connect", "socket.getaddrinfo") and seen.append(args))
from hf_nullspace.cli import main
assert main(sys.argv[1:]) == 0 and not seen and "wandb" not in sys.modules, seen
"""
    python("-c", program, "train", "cifar100/dmnsp", *flags(settings), "--output_dir", tmp_path / "out", cwd=tmp_path)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "model",
        "recipe.yaml",
        "report.html",
        "results.json",
    ]


def test_the_wandb_sweeps_command_gives_each_trial_a_folder(settings, tmp_path, monkeypatch):
    sweep = load_yaml((ROOT / "recipes/wandb/dmnsp.yaml").read_bytes())
    chosen = {key: spec.get("max") or spec.get("values", [2])[0] for key, spec in sweep["parameters"].items()}
    args = parse_command([*sweep["command"][4:-1], *(f"--{key}={value}" for key, value in chosen.items())])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep"), monkeypatch.setenv("WANDB_RUN_ID", "trial")
    plan = make_plan(load_recipe(args.recipe, settings | args.settings))
    assert (str(plan.output_dir), plan.config["method_args"]["p"]) == ("runs/cifar100/dmnsp/trial", 0.005)
    assert plan.config["learning_rate"] == 3e-3
