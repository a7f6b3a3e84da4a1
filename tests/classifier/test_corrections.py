"""Taking back, relabelling, merging and adding, and images that count once."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from hf_nullspace import ContinualClassifier, UsageError
from hf_nullspace.classifier.hub import _public_files
from hf_nullspace.classifier.model_files import LEARNED_IMAGES
from tests.support import assert_identical, colours, everything_in, photo_folder, scores, start, state_of


@pytest.fixture
def classifier(clip, tmp_path, monkeypatch):
    """Red and blue in task 0. Task 1 has a green class, and yellow images that are wrongly called red."""
    monkeypatch.chdir(tmp_path)
    classifier = ContinualClassifier.from_base(clip, bf16=False, disable_tqdm=True)
    classifier.learn(photo_folder(Path("first"), {"red": "red", "blue": "blue"}, 6))
    classifier.learn(photo_folder(Path("second"), {"red": "yellow", "green": "green"}, 6))
    return classifier


def labels(classifier, *names):
    test = colours(train=1, test=1)["test"]
    images = [test[test.features["label"].str2int(name)]["image"] for name in names]
    return [row[0]["label"] for row in classifier.predict(images)]


def test_forgetting_a_task_gives_the_model_that_never_saw_it_and_can_be_undone(classifier, clip):
    clean, before = ContinualClassifier.from_base(clip, bf16=False), state_of(classifier)
    clean.learn("first")
    assert labels(classifier, "red", "yellow") == ["red", "red"]
    classifier.forget(1)
    assert classifier.classes == ["blue", "red"] and classifier.tasks == [["blue", "red"], []]
    means = [model.state.shared["means"] for model in (classifier, clean)]
    assert_close(*means)
    assert labels(classifier, "red", "blue") == ["red", "blue"] and classifier.predict("second/red/0.jpg")[0].unknown
    classifier.undo()
    assert_identical(state_of(classifier), before)


@pytest.mark.parametrize(("relabel", "expected"), [("yellow", "yellow"), ("BLUE", "blue")])
def test_relabelling_moves_one_batch(classifier, relabel, expected):
    classifier.forget(1, "red", relabel)
    assert labels(classifier, "red", "yellow", "blue", "green") == ["red", expected, "blue", "green"]
    assert classifier.tasks[1] == ["green", expected]
    assert {c["learned_as"] for c in classifier.learn("second").repeats["conflicts"]} == {expected}


def test_merged_classes_keep_all_their_kinds_and_can_still_be_forgotten_by_task(classifier):
    classifier.merge_classes("green", "blue")
    classifier.merge_classes("blue", "red")
    classifier.learn(photo_folder(Path("third"), {"black": "black"}))
    classifier.save_pretrained("model")
    classifier = ContinualClassifier.from_pretrained("model")
    assert labels(classifier, "red", "yellow", "blue", "green", "black") == ["red"] * 4 + ["black"]
    classifier.forget(1)
    assert len(classifier.state.shared["means"]) == 3 and len(classifier.state.open_head().memory["/alias_bias"]) == 1


def test_a_class_by_name_gets_its_zero_shot_probability_until_it_has_images(classifier, clip):
    images, plain = sorted(Path("first").rglob("0.jpg")), start(clip, "zero_shot", bf16=False)
    before = scores(classifier, images)
    classifier.add_class("white")
    for name in classifier.classes:
        plain.add_class(name)
    white = scores(plain, images)[:, 3:]
    assert_close(scores(classifier, images), torch.cat([before * (1 - white), white], 1), atol=1e-4, rtol=0)
    classifier.learn(photo_folder(Path("third"), {"white": "white"}))
    assert "unseen" not in classifier.state.shared and labels(classifier, "white") == ["white"]
    classifier.forget(3)
    classifier.remove_class("blue")
    assert classifier.state.shared["unseen"].tolist() == [2]


def test_a_model_of_names_alone_predicts_and_learns(clip, tasks):
    classifier = ContinualClassifier.from_base(clip)
    classifier.add_class("red"), classifier.add_class("purple")
    assert classifier.predict(Image.new("RGB", (8, 8)))[0].familiarity is None
    classifier.learn(tasks[0])
    classifier.forget(2)
    assert classifier.classes == ["red", "purple"] and scores(classifier, Image.new("RGB", (8, 8))).sum() > 0.999


def test_refusals_change_nothing(classifier, checkpoints, tasks):
    text, blind, before = (
        start(checkpoints["clip"], "zero_shot"),
        start(checkpoints["vit"], "soft_nullspace"),
        classifier.state,
    )
    text.learn(tasks[0]), text.learn(tasks[1])
    for message, call, *arguments in [
        ("no task 2", classifier.forget, 2),
        ("no task -1", classifier.forget, -1),
        ("had no 'blue'", classifier.forget, 1, "blue"),
        ("already", classifier.forget, 1, "red", "Red"),
        ("empty", classifier.forget, 1, "red", " "),
        ("into itself", classifier.merge_classes, "red", "RED"),
        ("already", classifier.add_class, "Red"),
        ("no text tower", blind.add_class, "red"),
        ("only forget whole classes", text.merge_classes, "red", "blue"),
    ]:
        with pytest.raises(UsageError, match=message):
            call(*arguments)
    assert classifier.state is before
    text.forget(0)
    with pytest.raises(UsageError, match="no class"):
        text.forget(1)
    assert text.classes == ["blue", "yellow"]


def test_images_count_once_whatever_their_name_or_file_format(classifier):
    before, folder = classifier.state, shutil.copytree("first", "again")
    Image.open("first/red/1.jpg").save("again/blue/lossless.png")
    report = classifier.learn(folder)
    assert classifier.state is before and report.repeats["learned"] == 13 and "Nothing changed" in str(report)
    assert "lossless.png: labelled blue, learned as red" in str(report)

    Image.new("RGB", (9, 9), "red").save("again/red/new.png")
    shutil.copy("again/red/new.png", "again/red/new copy.png")
    report = classifier.learn(folder)
    assert report.images_per_class == {"red": 1} and report.repeats["copies"] == 1
    assert "has learned 12 of these" in classifier.evaluate("first")["data"][-1]

    classifier.remove_class("blue")
    assert classifier.learn("first").images_per_class == {"blue": 6}
    classifier.forget(1, "green")
    assert classifier.learn("second").images_per_class == {"green": 6}


def test_digests_do_not_leave(classifier):
    classifier.save_pretrained("model"), classifier.export("exported")
    digest = classifier.state.learned_images().files_N[:1].numpy().tobytes()
    assert digest in Path("model", LEARNED_IMAGES).read_bytes()
    sent = [
        *_public_files(classifier.state, "me/model", False).values(),
        *map(Path.read_bytes, Path("exported").iterdir()),
    ]
    assert not any(digest in content or LEARNED_IMAGES.encode() in content for content in sent)


def test_the_commands(command, model):
    command("learn", model, "two")
    saved = everything_in(Path(model))
    assert "has learned them: 12" in command("learn", model, "one").out and everything_in(Path(model)) == saved

    output = command("forget", model, "--task", 1, "--label", "no").out
    assert "are gone: no." in output and "nothing of it stays" in output
    assert "UNKNOWN" in command("predict", model, "two/no/0.jpg").out
    familiar, strange = json.loads(command("predict", model, "one/cat/2.jpg", "two/no/0.jpg", "--json").out)
    assert strange["unknown"] and not familiar["unknown"] and 0 <= strange["familiarity"] < familiar["familiarity"] <= 1
    command("undo", model)
    assert "Nothing changed" in command("learn", model, "two").out

    assert command("classes", model, "--merge", "cat", "dog", "--merge", "no", "ant").out.split() == [
        "0",
        "dog",
        "1",
        "ant",
    ]
    assert command("classes", model, "--add", "emu").out.split()[-1] == "emu"
    rows = json.loads(command("embed", model, "one/cat", "--json").out)
    embeddings = ContinualClassifier.from_pretrained(model).embed([row["path"] for row in rows])
    assert_close(torch.tensor([row["embedding"] for row in rows]), embeddings)
    assert_close(embeddings.norm(dim=1), torch.ones(6))
    assert len(command("embed", model, "one/cat/0.jpg").out.split("\t")) == 1 + 24


def test_learn_names_a_wrong_label(clip, tmp_path):
    folder = photo_folder(tmp_path, {"red": "red", "blue": "blue", "green": "green"}, 15)
    (folder / "red/3.jpg").rename(folder / "blue/stray.jpg")
    assert "stray.jpg: labelled blue, looks like red" in str(ContinualClassifier.from_base(clip).learn(folder))
