import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hf_nullspace.registry import METHODS
from tests.support import ON_PRETRAINED, everything_in, photo_folder, python


@pytest.mark.parametrize("method", ON_PRETRAINED)
def test_the_whole_workflow(method, command, clip):
    start = ["--model_name_or_path", clip, "--method", method]
    assert "Started a new model in model" in command("learn", "model", "one", *start).out
    report = command("learn", "model", "two", *start, "--eval_data", "one").out
    assert "Old classes, measured" in report and "Updated" in report
    # RanPAC holds out a fifth of a task, which is two images here.
    assert ("There are too few" if method == "ranpac" else "Confused with old classes") in report

    info, stored = json.loads(command("info", "model", "--json").out), 24 * METHODS[method].stores_images
    assert (info["base_model"], info["method"], info["stored_images"]) == (clip, method, stored)
    assert (info["classes"], info["tasks"]) == (["cat", "dog", "ant", "no"], [["cat", "dog"], ["ant", "no"]])
    assert "ant, no" in command("info", "model").out

    rows = json.loads(command("predict", "model", "two", "--json").out)
    assert all(sum(p["score"] for p in row["predictions"]) == pytest.approx(1) for row in rows)
    right = [row["path"].split("/")[1] == row["predictions"][0]["label"] for row in rows]
    result = json.loads(command("evaluate", "model", "two", "--json").out)
    assert (result["num_images"], result["accuracy"]) == (12, pytest.approx(100 * sum(right) / 12))
    assert result["per_class"] == pytest.approx({"ant": 100 * sum(right[:6]) / 6, "no": 100 * sum(right[6:]) / 6})
    assert result["per_task"] == [None, result["accuracy"]]

    command("classes", "model", "--rename", "no", "007")
    assert command("classes", "model", "--remove", "cat").out.split() == ["0", "dog", "1", "ant", "2", "007"]
    command("undo", "model")
    assert command("classes", "model").out.split()[1::2] == ["cat", "dog", "ant", "007"]


def test_the_workflow_on_a_conv_net(command):
    start = ["--model_name_or_path", "alexnet", "--method", "er_res", "--num_train_epochs", 8]
    assert "Set method to one of: gpcns" in command("learn", "net", "one", *start[:2], status=2).err
    command("learn", "net", "one", *start)
    assert "Old classes, measured" in command("learn", "net", "two", *start, "--eval_data", "one").out
    photo_folder(Path("more"), {"ant": "black", "no": "white"})
    assert "['ant', 'no'] already" in command("learn", "net", "more", status=2).err
    assert re.search("Stored images +24.*Task 1 +ant, no", command("info", "net").out, re.DOTALL)

    for wrong in ([], ["--task", 2], ["--task", -1]):
        assert "from 0 to 1" in command("predict", "net", "two", *wrong, status=2).err
    for row in json.loads(command("predict", "net", "two", "--task", 1, "--json").out):
        assert [p["label"] for p in row["predictions"]] == (["ant", "no"] if "ant" in row["path"] else ["no", "ant"])
        assert sum(p["score"] for p in row["predictions"]) == pytest.approx(1)
    assert json.loads(command("evaluate", "net", "one", "--json").out)["per_task"] == [100, None]
    assert "AutoModel" in command("export", "net", "served", status=2).err

    command("classes", "net", "--remove", "cat")
    assert json.loads(command("info", "net", "--json").out)["stored_images"] == 18
    assert command("predict", "net", "two/ant/0.jpg", "--task", 1).out.startswith("two/ant/0.jpg\tant ")
    assert "4 classes" in command("undo", "net").out


def test_the_default_methods_report_has_no_estimate_for_old_classes(command, model, tmp_path):
    photo_folder(tmp_path / "three", {"ant": "green", "puppy": "red"}, count=8)
    report = command("learn", model, "three").out
    assert "16 held-out images" in report and "puppy as dog" in report
    assert "Evaluation data (--eval_data) measures it" in report and "did not train" in report


def test_predict_answers_for_the_readable_images_and_fails(command, model, tmp_path):
    (tmp_path / "one/cat/1.jpg").write_text("not an image")
    output = command("predict", model, "one", "absent.png", "--json", "--top_k", 1, status=2)
    assert [len(row["predictions"]) for row in json.loads(output.out)] == [1] * 11
    assert "one/cat/1.jpg" in output.err and "absent.png" in output.err
    assert command("predict", model, "one/dog/0.jpg").out.startswith("one/dog/0.jpg\tdog ")


def test_evaluate_counts_unknown_classes_as_wrong(command, model, tmp_path):
    photo_folder(tmp_path / "three", {"DOG": "red", "fox": "green"})
    output = command("evaluate", model, "three").out
    assert "8 images: 50.00%" in output and "count as wrong: fox" in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("learn one two", "neither empty nor a saved model"),
        ("learn model one/absent", "does not exist"),
        ("learn fresh one/absent --from model", "does not exist"),
        ("learn model two --method dmnsp", "cannot change to 'dmnsp'"),
        ("learn model two --method_args.input_softness 5", "cannot change"),
        ("learn model two --adapter_bottleneck 5", "adapter_bottleneck=16"),
        ("learn model two --from model", "holds one already"),
        ("learn model two --eval_dat one", "Did you mean 'eval_data'"),
        ("learn model", "Expected MODEL DATA"),
        ("predict absent one", "not a saved model"),
        ("predict model absent.png", "no such file"),
        ("predict model model", "no image under"),
        ("predict model one --task 1", "task-incremental"),
        ("classes model --remove cow", "Unknown class 'cow'"),
        ("undo model", "no earlier state"),
        ("undo absent", "not a saved model"),
        ("export model one", "is not empty"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(words, message, command, model, tmp_path):
    before = everything_in(tmp_path)
    assert message in command(*words.split(), status=2).err
    assert everything_in(tmp_path) == before


def test_two_learns_at_once_lose_no_class(command, model, tmp_path):
    photo_folder(tmp_path / "three", {"owl": "black"})
    processes = [
        subprocess.Popen([sys.executable, "-m", "hf_nullspace", "learn", model, data]) for data in ("two", "three")
    ]
    assert [process.wait(300) for process in processes] == [0, 0]
    assert set(json.loads(command("info", model, "--json").out)["classes"]) == {"cat", "dog", "ant", "no", "owl"}


def test_predict_imports_no_training_code(model, tmp_path):
    process = python("-X", "importtime", "-m", "hf_nullspace", "predict", model, "one/dog/0.jpg", cwd=tmp_path)
    assert not {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()} & {
        "datasets",
        "wandb",
        "evaluate",
    }
