"""Pushes lose no work and leak no name. The real client talks to the stand-in Hub, from this process."""

import io
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard, constants, hf_api
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load
from transformers import AutoModel, pipeline

from hf_nullspace import ContinualClassifier, UsageError
from hf_nullspace.runtime import network
from tests.stand_in_hub import StandInHub
from tests.support import QUICK, flags, photo_folder, start


@pytest.fixture(autouse=True)
def hub(clip, tmp_path, monkeypatch):
    with StandInHub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        values = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for key, value in (
            values | {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_TELEMETRY": True}
        ).items():
            monkeypatch.setattr(constants, key, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(transformers.utils.hub.hf_api(), "endpoint", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        server.private["lab/clip"] = False
        server.commit("lab/clip", {path.name: path.read_bytes() for path in Path(clip).iterdir()})
        yield server
        server.shutdown()


@pytest.fixture
def pushed(command):
    command("learn", "model", "one", "--model_name_or_path", "lab/clip", "--method", "zero_shot")
    command("push", "model", "me/pets")
    photo_folder(Path("three"), {"owl": "black"})


def classes(hub, repo="me/pets"):
    return json.loads(hub.files(repo)["nullspace_config.json"])["classes"]


def card(hub):
    return ModelCard(hub.files("me/pets")["README.md"].decode())


def append(path, text):
    Path(path).write_text(Path(path).read_text() + text)


def test_the_second_of_two_copies_is_refused_until_forced(hub, command, pushed):
    command("learn", "a", "two", "--from", "me/pets")
    command("learn", "b", "three", "--from", "me/pets")
    command("push", "a", "me/pets")
    for stale in ("b", "model"):
        assert "--force" in command("push", stale, "me/pets", status=2).err
    assert classes(hub) == ["cat", "dog", "ant", "no"]
    command("push", "b", "me/pets", "--force")
    assert classes(hub) == ["cat", "dog", "owl"]


def test_a_folder_pushes_again_after_any_changes_of_its_own(hub, command, pushed):
    command("learn", "model", "two")
    command("classes", "model", "--rename", "no", "yes")
    command("push", shutil.move("model", "moved"), "me/pets")
    command("undo", "moved")
    command("push", "moved", "pets")
    assert classes(hub) == ["cat", "dog", "ant", "no"] and "lineage.json" not in hub.files("me/pets")


def test_an_object_and_its_folder_know_what_it_pushed_and_saved(hub, command, pushed):
    first, second = (ContinualClassifier.from_pretrained(source) for source in ("model", "me/pets"))
    first.learn("two")
    first.push_to_hub("me/pets")
    first.remove_class("no")
    first.push_to_hub("me/pets")
    second.learn("three")
    with pytest.raises(UsageError, match="has changed since"):
        second.push_to_hub("me/pets")
    command("push", "model", "me/pets", status=2)  # the folder lacks what the object learned
    first.save_pretrained("model")
    command("learn", "model", "three")
    command("push", "model", "me/pets")
    assert classes(hub) == ["cat", "dog", "ant", "owl"]


def test_a_commit_that_lands_amid_a_push_is_kept(hub, command, pushed):
    command("learn", "model", "two")
    hub.before_commit = lambda: hub.commit("me/pets", {"nullspace_config.json": b"theirs"})
    assert "changed during this push" in command("push", "model", "me/pets", status=2).err
    assert hub.files("me/pets")["nullspace_config.json"] == b"theirs"


def test_another_model_is_replaced_only_by_force_and_leaves_no_stale_file(hub, command, pushed, tasks):
    hub.private["me/other"] = True
    hub.commit("me/other", {"pytorch_model.bin": b"theirs"})
    assert "holds other work" in command("push", "model", "me/other", status=2).err

    hub.commit("me/pets", {"paper.pdf": b"mine", "base_model/config.json": b"{}"})
    net = start("lenet", "finetune")
    net.learn(tasks[0])
    with pytest.raises(UsageError, match="another model"):
        net.push_to_hub("me/pets")
    net.push_to_hub("me/pets", force=True), net.push_to_hub("me/net")
    assert hub.files("me/pets").keys() == {*hub.files("me/net"), "paper.pdf"}


def test_a_run_checks_its_repository_before_it_trains_and_may_push_twice(hub, command, pushed, colours_on_disk):
    settings = {"model_name_or_path": "lab/clip", "dataset_name": colours_on_disk, "method": "zero_shot"}
    words = ["train", *flags(QUICK | settings), "--num_tasks", 2, "--output_dir", "run", "--push_to_hub"]
    assert "another model" in command(*words, "--hub_model_id", "me/pets", status=2).err
    assert not Path("run").exists()
    command(*words), command(*words)
    assert len(classes(hub, "me/run")) == 6


def test_notes_are_pushed_and_pulled_and_those_made_on_the_hub_are_kept(hub, command, pushed):
    path = Path("model/README.md")
    path.write_text(path.read_text().replace("---\n", "---\nlicense: mit\n", 1) + "\nAsk Ann.\n")
    command("push", "model", "me/pets")
    command("learn", "copy", "two", "--from", "me/pets")
    assert "Ask Ann." in Path("copy/README.md").read_text()

    hub.commit("me/pets", {"README.md": card(hub).content.replace("Ann", "Bob").encode()})
    command("push", "copy", "me/pets"), command("push", "copy", "me/pets")
    assert card(hub).data.license == "mit" and "Ask Bob." in card(hub).text and "4 classes" in card(hub).text
    append("copy/README.md", "Or Cy.\n")
    assert "both changed" in command("push", "copy", "me/pets", status=2).err


def test_no_old_name_and_no_folders_name_leaves(hub, command, tasks):
    photo_folder(Path("Ward 7"), {"Jane Doe": "red", "John_Roe": "green", "cat": "blue"})
    shutil.copytree("Ward 7", "Clinic exam")
    photo_folder(Path("Clinic exam"), {"Ann Poe": "white"})
    command("learn", "model", "Ward 7", "--model_name_or_path", "lab/clip", "--eval_data", "Clinic exam")
    for step, change in enumerate([("--rename", "Jane Doe", "p1", "--rename", "John_Roe", "p2"), ("--remove", "cat")]):
        command("classes", "model", *change)
        command("push", "model", f"me/out{step}"), command("export", "model", f"out{step}")
        files = [*hub.files(f"me/out{step}").values(), *(path.read_bytes() for path in Path(f"out{step}").iterdir())]
        names = [b"jane", b"john", b"ann poe", b"ward 7", b"clinic", *[b'"cat"', b" cat."] * step]
        assert not [name for name in names for content in files if name in content.lower()]
    here, there = (ContinualClassifier.from_pretrained(source) for source in ("model", "me/out1"))
    assert there.predict("one/cat/0.jpg") == here.predict("one/cat/0.jpg")


def test_the_hub_takes_the_card_of_a_result_on_a_dataset_with_no_name(hub, tasks):
    classifier = start("lab/clip", "zero_shot")
    classifier.learn(tasks[0], eval_data=tasks[0])
    classifier.push_to_hub("me/pets")
    assert [result.dataset_type for result in card(hub).data.eval_results] == ["local-data"]
    with pytest.raises(ValueError, match="Invalid metadata"):
        hf_api.api._validate_yaml(card(hub).content.replace("local-data", "a dataset"))


def test_a_token_that_may_not_create_pushes_and_a_private_repository_is_not_called_public(hub, command, pushed):
    hub.may_create = False
    command("learn", "model", "two")
    command("push", "model", "me/pets"), command("push", "model", "pets")
    assert len(classes(hub)) == 4
    assert "Cannot upload" in command("push", "model", "me/new", status=2).err
    assert "exists and is private" in command("push", "model", "me/pets", "--public", status=2).err


@pytest.mark.parametrize("limited", ["", r"\w+ /api/", "GET /api/"])
def test_the_cache_serves_at_the_hubs_rate_limit(limited, hub, command, pushed):
    expected = command("predict", "me/pets", "one").out
    hub.rate_limited = f"({limited})"
    network._answers.cache_clear()
    assert command("predict", "me/pets", "one").out == expected
    assert ContinualClassifier.from_base("lab/clip").manifest.base_model.revision == hub.sha("lab/clip")


def test_a_checkpoint_of_bin_weights_asks_for_no_conversion(hub, monkeypatch):
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    asked, weights = threading.Event(), io.BytesIO()
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *args, **kwargs: asked.set())
    torch.save(load(hub.files("lab/clip")["model.safetensors"]), weights)
    hub.commit("lab/clip", {"pytorch_model.bin": weights.getvalue()}, ["model.safetensors"])
    ContinualClassifier.from_base("lab/clip")
    assert not asked.is_set() and "DISABLE_SAFETENSORS_CONVERSION" not in os.environ
    AutoModel.from_pretrained("lab/clip")
    assert asked.wait(10)


def test_a_pipeline_on_a_saved_model_points_to_export_and_peft_still_loads_it(hub, command, clip):
    command("learn", "model", "one", "--model_name_or_path", "lab/clip")
    command("push", "model", "me/pets")
    lora = get_peft_model(AutoModel.from_pretrained("lab/clip"), LoraConfig(target_modules=["q_proj"]))
    lora.save_pretrained(shutil.copytree("model", "lora"))
    for source in ("model", "me/pets", "lora"):
        with pytest.raises(ValueError, match="hf-nullspace export MODEL DIR"):
            pipeline("image-classification", source)
        assert PeftModel.from_pretrained(AutoModel.from_pretrained(clip), source).peft_config
