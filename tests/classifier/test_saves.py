"""Saves and exports lose nothing of the owner's: another model, notes in the card, or the files' modes."""

import itertools
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from hf_nullspace import ContinualClassifier, UsageError, undo_last_change
from hf_nullspace.classifier.notes import Notes
from hf_nullspace.files import filling
from tests.support import ROOT, everything_in, start


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(folder):
    return {path.stat().st_mode & 0o777 for path in Path(folder).rglob("*") if path.is_file()}


def test_another_model_is_replaced_only_on_request_and_undo_brings_it_back(model, tasks, tmp_path):
    folder, net = Path(model), start("lenet", "finetune")
    net.learn(tasks[0])
    net.save_pretrained("net")
    before = everything_in(folder)
    with pytest.raises(UsageError, match="overwrite=True"):
        net.save_pretrained(folder)
    assert everything_in(folder) == before

    net.save_pretrained(folder, overwrite=True)
    assert {path.name for path in folder.iterdir()} == {"undo", *(path.name for path in Path("net").iterdir())}
    assert ContinualClassifier.from_pretrained(folder).classes == net.classes
    undo_last_change(folder)
    assert everything_in(folder) == before


def test_notes_and_front_matter_outlast_saves_and_undo(command, model):
    path = Path(model, "README.md")
    card = ModelCard.load(path)
    card.data.license, card.data.tags = "mit", [*card.data.tags, "pets"]
    card.text = f"Above.\n{card.text}\nBelow, in €.\n"
    path.write_text(card.content, encoding="utf-8-sig", newline="\r\n")
    command("learn", model, "two")
    command("classes", model, "--rename", "cat", "lion")
    path.write_text(path.read_text() + "Later.\n")
    command("undo", model)

    after = ModelCard.load(path)
    assert (after.data.license, after.data.tags) == ("mit", card.data.tags)
    assert after.text.strip().startswith("Above.") and after.text.endswith("Below, in €.\nLater.\n")
    assert after.text.count("# An image classifier") == 1 and "4 classes" in after.text and "lion" not in after.text


def test_the_notes_are_found_in_cards_that_have_no_marks(tmp_path):
    shutil.unpack_archive(ROOT / "tests/saved_models/format_1.tar.xz", tmp_path, filter="data")
    cards = [path.read_text() for path in tmp_path.glob("*/README.md")]
    assert len(cards) > 2 and not any(map(Notes.of, cards))
    edited = cards[0].replace("---\n", "---\nlicense: mit\n", 1).replace("## Use", "Mine.\n\n## Use") + "\nToo.\n"
    assert Notes.of(edited) == Notes({"license": "mit"}, "", "Mine.\n\nToo.")


def test_front_matter_with_a_slip_stops_no_save(command, model):
    path = Path(model, "README.md")
    path.write_text(path.read_text().replace("---\n", "---\nlicense: [mit\n", 1))
    command("classes", model, "--rename", "cat", "lion")
    assert "license: [mit" in path.read_text() and "lion" in ModelCard.load(path).text


def test_a_save_keeps_modes_and_new_files_follow_the_umask(umask, command, model):
    command("export", model, "served")
    assert modes(model) == modes("served") == {0o644}
    for path in Path(model).iterdir():
        path.chmod(0o600)
    for words in (["learn", model, "two"], ["undo", model]):
        command(*words)
        assert modes(model) == {0o600}


@pytest.mark.parametrize("moment", range(3))
def test_an_export_that_was_killed_can_run_again(moment, command, model, monkeypatch):
    calls, rename = itertools.count(), Path.rename

    def copying_first(path, target):
        if next(calls) == moment:  # what a kill would leave, with no time to tidy up
            shutil.copytree("whole", "killed")
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copying_first)
        command("export", model, "whole")
    command("export", model, "killed")
    assert everything_in(Path("killed")) == everything_in(Path("whole"))


def test_a_file_of_the_users_in_an_unfinished_export_is_safe(tmp_path):
    with filling(tmp_path / "first") as scratch:
        (scratch / "half").touch()
        killed = shutil.copytree(tmp_path / "first", tmp_path / "killed")
    (killed / "mine").touch()
    with pytest.raises(UsageError, match="not empty"), filling(killed):
        pass
    (killed / "mine").unlink()
    with filling(killed) as scratch:
        (scratch / "whole").touch()
    assert [path.name for path in killed.iterdir()] == ["whole"]
