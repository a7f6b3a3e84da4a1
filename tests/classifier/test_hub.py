"""The real client against a stand-in Hub. It reads its address at import, so each step is a process."""

import json
import re
import shutil
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from safetensors.torch import load

from hf_nullspace import ContinualClassifier
from tests.forks import forked_commands
from tests.stand_in_hub import StandInHub
from tests.support import QUICK, flags, photo_folder, python, start


@pytest.fixture
def hub():
    with StandInHub() as server:
        yield server
        server.shutdown()


@pytest.fixture
def command(hub, tmp_path):
    with ExitStack() as stack:
        with_cache = cache(
            lambda name: stack.enter_context(forked_commands(tmp_path, hub.environment(tmp_path / name)))
        )
        yield lambda *words, cache="cache", status=0: with_cache(cache)(*words, status=status)


@pytest.fixture
def base_on_hub(hub, clip):
    hub.private["lab/clip"] = False
    hub.commit("lab/clip", {path.name: path.read_bytes() for path in Path(clip).iterdir()})
    return "lab/clip"


@pytest.mark.parametrize("base", ["on the Hub", "local"])
def test_push_pull_predict_learn_and_push_again(base, hub, command, base_on_hub, clip, tmp_path):
    photo_folder(tmp_path / "may", {"robin": "red", "<b>jay": "blue"})
    photo_folder(tmp_path / "june", {"finch": "green"})
    base = base_on_hub if base == "on the Hub" else str(shutil.copytree(clip, tmp_path / "base"))
    unseen = photo_folder(tmp_path / "unseen/may", {"<b>jay": "blue", "robin": "red"})  # other noise, by its order
    command("learn", "birds", "may", "--model_name_or_path", base, "--eval_data", unseen)
    first = command("push", "birds", "me/birds").stdout.strip().rpartition("/")[2]
    expected = json.loads(command("predict", "birds", "may", "--json").stdout)
    shutil.rmtree(tmp_path / "base", ignore_errors=True)

    assert json.loads(command("predict", "me/birds", "may", "--json", cache="empty").stdout) == expected
    assert not [name for name in hub.downloads if "birds" in name and re.search("memory|README|tokenizer", name)]
    command("learn", "copy", "june", "--from", "me/birds", cache="empty")
    command("push", "copy", "me/birds", cache="empty")

    check = f"""
from hf_nullspace import ContinualClassifier as C
assert C.from_pretrained("me/birds").classes == ["<b>jay", "robin", "finch"]
assert C.from_pretrained("me/birds", revision="{first}").classes == ["<b>jay", "robin"]
"""
    card = ModelCard(hub.files("me/birds", first)["README.md"].decode())
    shutil.copy(tmp_path / "june/finch/0.jpg", tmp_path / "photo.jpg")
    usage = re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1]
    output = python("-c", check + usage, cwd=tmp_path, env=hub.environment(tmp_path / "third")).stdout
    assert output.startswith("[[{'label': 'finch'")

    assert hub.private["me/birds"]
    assert [(result.dataset_name, result.metric_value) for result in card.data.eval_results] == [("local-data", 100)]
    assert card.data.base_model == (base if base == base_on_hub else None)
    for files in hub.commits["me/birds"].values():
        assert not [name for name in files if name.startswith("undo")]
        assert not [
            name for name, content in files.items() if re.search(b"hf_secret|" + bytes(tmp_path.parent), content)
        ]


def test_nothing_becomes_public_unasked(hub, command, base_on_hub, clip, tasks, tmp_path):
    classifier = ContinualClassifier.from_base(clip)
    classifier.learn(tasks[0])
    classifier.save_pretrained(tmp_path / "model")
    before = hub.files(base_on_hub)

    assert "exists and is public" in command("push", "model", base_on_hub, status=2).stderr
    assert "would be published" in command("push", "model", "me/open", "--public", status=2).stderr
    assert hub.files(base_on_hub) == before and "me/open" not in hub.commits
    command("push", "model", "me/open", "--public", "--base_model", base_on_hub)
    assert not hub.private["me/open"] and not [name for name in hub.files("me/open") if "/" in name]


def test_stored_images_leave_only_on_request(hub, command, tasks, tmp_path):
    classifier = start("lenet", "agem")
    classifier.learn(tasks[0])
    classifier.save_pretrained(tmp_path / "model")
    photo_folder(tmp_path / "new", {"owl": "black", "swan": "white"})
    command("push", "model", "me/net", "--public")
    command("push", "model", "me/whole", "--include_images")

    assert list(load(hub.files("me/net")["memory.safetensors"])) == ["num_tasks"]
    assert "stored training images: 0" in hub.files("me/net")["README.md"].decode()
    (row, *_) = json.loads(command("predict", "me/net", "new", "--json").stdout)
    assert row["predictions"] == [pytest.approx(p) for p in classifier.predict(tmp_path / row["path"])[0]]
    assert "uploaded without its 16" in command("learn", "copy", "new", "--from", "me/net", status=2).stderr
    assert "4 classes" in command("learn", "copy", "new", "--from", "me/whole").stdout


def test_the_rivals_predict_and_go_on_learning_from_the_hub(hub, base_on_hub, tmp_path):
    photo_folder(tmp_path / "may", {"robin": "red", "jay": "blue"})
    photo_folder(tmp_path / "june", {"finch": "green"})
    program = f"""
from hf_nullspace import ContinualClassifier as C
for n, method in enumerate(["moe4adapters", "moe4adapters+dmnsp", "rapf", "clap4clip", "proof"]):
    local = C.from_base("{base_on_hub}", method)
    local.learn("may")
    local.push_to_hub(f"me/bare{{n}}"), local.push_to_hub(f"me/whole{{n}}", include_images=True)
    bare, whole = C.from_pretrained(f"me/bare{{n}}"), C.from_pretrained(f"me/whole{{n}}")
    assert bare.predict("may/jay/0.jpg") == local.predict("may/jay/0.jpg")
    print(bare.info()["stored_images"], whole.info()["stored_images"])
    local.learn("june"), whole.learn("june")
    assert whole.predict("may/jay/0.jpg") == local.predict("may/jay/0.jpg")
"""
    output = python("-c", program, cwd=tmp_path, env=hub.environment(tmp_path / "cache")).stdout
    assert output.splitlines() == ["0 0"] * 3 + ["0 8"] * 2
    card = hub.files("me/whole4")["README.md"].decode()
    assert "stored training images: 8" in card and "Stores exemplars" in card


def test_a_run_uploads_its_last_model(hub, command, base_on_hub, tmp_path):
    command("train", *flags(QUICK), "--model_name_or_path", base_on_hub, "--output_dir", "run", "--push_to_hub")
    last = json.loads((tmp_path / "run/results.json").read_text())["metrics"]["last"]
    (result,) = ModelCard(hub.files("me/run")["README.md"].decode()).data.eval_results
    assert hub.private["me/run"] and (result.dataset_name, result.metric_value) == ("digits", pytest.approx(last))
