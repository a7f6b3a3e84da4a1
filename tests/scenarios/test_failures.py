"""A machine that fails: kills, a full disk, no memory, no network, and two writers at once."""

import resource
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from hf_nullspace import ContinualClassifier, UsageError
from hf_nullspace.backbones.pretrained import PretrainedBackbone
from hf_nullspace.classifier import storage
from hf_nullspace.classifier.model_files import encode_state
from hf_nullspace.classifier.storage import open_model
from hf_nullspace.registry import METHODS, PRETRAINED
from tests.stand_in_hub import StandInHub
from tests.support import QUICK, assert_identical, everything_in, flags, python, start, state_of


@pytest.mark.parametrize(
    ("count", "words"),
    [
        (50, "learn two"),
        (8, "forget --task 0 --label cat --relabel lion"),
        (8, "classes --merge cat dog"),
        (8, "classes --add emu"),
    ],
)
def test_a_change_stopped_at_any_moment_leaves_the_old_model_or_the_new_and_can_run_again(
    count, words, command, clip, tmp_path
):
    method = ["--method", "dmnsp", *flags(QUICK)] if words == "learn two" else []
    command("learn", "old", "one", "--model_name_or_path", clip, *method)
    python("-m", "tests.killer", tmp_path, count, *(tmp_path / w if w == "two" else w for w in words.split()))

    def model(folder):
        return encode_state(open_model(folder), ".")

    old, new = model(tmp_path / "old"), model(tmp_path / "unbroken")
    stopped = [model(folder) for folder in tmp_path.glob("stopped-*")]
    assert len(stopped) == count + 5 and old != new
    assert (
        stopped.count(old) + stopped.count(new) == count + 5
        and min(stopped.count(old), stopped.count(new)) > count // 10
    )
    for folder in tmp_path.glob("again-*"):
        assert model(folder) == new
        assert encode_state(storage.undo_last_change(folder), ".") == old


def test_a_full_disk_leaves_the_model_as_it_was(command, model):
    before, limits = everything_in(Path(model)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))  # the adapter fits, and the memory does not
    try:
        error = command("learn", model, "two", status=2).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write to model: File too large" in error and everything_in(Path(model)) == before
    assert "4 classes" in command("learn", model, "two").out


def test_a_save_from_python_does_not_overwrite_anothers_classes(command, model):
    first, second = (ContinualClassifier.from_pretrained(model) for _ in range(2))
    first.learn("two")
    first.save_pretrained(model)
    first.rename_class("no", "yes")
    first.save_pretrained(model)
    second.rename_class("cat", "lion")
    with pytest.raises(UsageError, match="has changed since"):
        second.save_pretrained(model)
    assert ContinualClassifier.from_pretrained(model).classes == ["cat", "dog", "ant", "yes"]


def test_a_save_that_lands_amid_a_read_gives_the_new_model(command, model, monkeypatch):
    learner, current = ContinualClassifier.from_pretrained(model), storage.current
    learner.learn("two")

    def saving_first(folder, name):
        if name == "head.safetensors":
            monkeypatch.setattr(storage, "current", current)
            learner.save_pretrained(model)
        return current(folder, name)

    monkeypatch.setattr(storage, "current", saving_first)
    assert len(open_model(model).manifest.classes) == 4


class Poison(TrainerCallback):
    def on_step_begin(self, *args, model, **kwargs):
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.fill_(torch.nan)


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("zero_shot", "ranpac")])
def test_a_loss_that_turns_nan_stops_the_task_and_changes_nothing(method, clip, tasks):
    """RanPAC trains nothing in a second task."""
    classifier = start(clip if PRETRAINED in METHODS[method].backbones else "lenet", method, max_steps=2)
    classifier.learn(tasks[0], assess=False)
    before = state_of(classifier)
    with pytest.raises(UsageError, match="Lower the learning rate"):
        classifier.learn(tasks[1], callbacks=[Poison()])
    assert_identical(state_of(classifier), before)


def test_a_run_that_diverges_keeps_its_last_save(command, clip, colours_on_disk, monkeypatch):
    features = PretrainedBackbone._embed

    def failing(self, pixel_values, *args):
        return features(self, pixel_values * (torch.nan if Path("out/model").exists() else 1), *args)

    monkeypatch.setattr(PretrainedBackbone, "_embed", failing)
    settings = QUICK | {"model_name_or_path": clip, "dataset_name": colours_on_disk, "num_tasks": 3}
    for method in ("soft_nullspace", "dmnsp", "rapf"):
        words = flags(settings | {"method": method, "feature_cache": False, "output_dir": "out"})
        assert "learning rate" in command("train", *words, status=2).err
        assert len(open_model(Path("out").rename(method) / "model").manifest.tasks) == 1


@pytest.mark.parametrize(
    ("training", "setting"), [(True, "per_device_train_batch_size"), (False, "per_device_eval_batch_size")]
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_running_out_of_memory_names_the_setting_to_lower(device, training, setting, command, clip, monkeypatch):
    features = PretrainedBackbone._embed

    def greedy(self, pixel_values, *args):
        if self.training == training and pixel_values.any():
            if device == "cuda":
                raise torch.OutOfMemoryError("CUDA out of memory.")
            torch.empty(2**60, dtype=torch.uint8)
        return features(self, pixel_values, *args)

    monkeypatch.setattr(PretrainedBackbone, "_embed", greedy)
    method = "dmnsp" if training else "soft_nullspace"
    error = command("learn", "new", "one", "--model_name_or_path", clip, "--method", method, status=2).err
    assert f"Out of memory. Lower {setting}" in error


OFFLINE = """
import sys
from hf_nullspace.cli import main
from hf_nullspace.runtime import network
network._TIMEOUT_SECONDS = 0.5
print([main(line.split()) for line in sys.argv[1:]])
"""


def test_with_a_hub_that_never_answers_the_cache_serves_and_the_rest_is_refused(command, clip, tmp_path):
    with StandInHub() as hub:
        hub.private["me/base"] = False
        hub.commit("me/base", {path.name: path.read_bytes() for path in Path(clip).iterdir()})
        environment = hub.environment(tmp_path / "cache")
        online = ["learn model one --model_name_or_path me/base", "push model me/birds", "predict me/birds two"]
        before = python("-c", OFFLINE, *online, cwd=tmp_path, env=environment).stdout
        hub.shutdown()  # its port stays open, and takes connections that nothing reads
        (tmp_path / "model").rename(tmp_path / "moved")
        works = [
            "predict moved two",
            "predict me/birds two",
            "learn moved two",
            "learn new one --model_name_or_path me/base",
        ]
        fails = [
            "predict me/other two",
            "learn moved me/data",
            "push moved me/birds",
            "learn x one --model_name_or_path me/y",
        ]
        after = python("-c", OFFLINE, *works, *fails, cwd=tmp_path, env=environment)
    assert before.endswith("[0, 0, 0]\n") and after.stdout.endswith("[0, 0, 0, 0, 2, 2, 2, 2]\n"), after.stderr
    assert after.stdout.splitlines()[:24] == before.splitlines()[-13:-1] * 2
    assert "Retrying" not in after.stderr and after.stderr.count("hf-nullspace: error: Cannot") == 4
