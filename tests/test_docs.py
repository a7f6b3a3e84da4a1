"""The manual's examples run, on a tiny checkpoint and small data in place of those that they name."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from hf_nullspace.cli import main
from hf_nullspace.experiment.sweep import expand
from hf_nullspace.recipe_files import load_recipe
from tests.forks import forked_commands
from tests.stand_in_hub import StandInHub
from tests.support import ROOT, SIGLIP, photo_folder, python


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo_folder(tmp_path / "photos/january", {"robin": "red", "jay": "blue"})
    photo_folder(tmp_path / "photos/february", {"finch": "green", "canary": "yellow"})
    shutil.copy("photos/january/jay/0.jpg", "a.jpg")
    photo_folder(tmp_path / "photos/march", {"crow": "black"})
    photo_folder(tmp_path / "photos/test", {"jay": "blue", "finch": "green"})


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/backbones.md"])
def test_python_examples(page, photos, checkpoints, colours_on_disk, capsys):
    stand_ins = {SIGLIP: checkpoints["siglip"], "uoft-cs/cifar100": colours_on_disk, "fine_label": "label"}
    for code in blocks(page, "python"):
        exec(re.sub("|".join(stand_ins), lambda match: stand_ins[match[0]], code), {})
    assert "[[{'label': 'jay'" in capsys.readouterr().out


def test_the_guide_from_photos_to_a_served_model(photos, checkpoints, tmp_path):
    with StandInHub() as hub:
        for repo, family in {SIGLIP: "siglip", "facebook/dinov2-small": "dinov2"}.items():
            hub.private[repo] = False
            hub.commit(repo, {path.name: path.read_bytes() for path in Path(checkpoints[family]).iterdir()})
        where = {"cwd": tmp_path, "env": hub.environment(tmp_path / "cache")}
        with forked_commands(**where) as command:
            for line in "".join(blocks("docs/guide.md", "bash")).splitlines():
                assert command(*shlex.split(line)[1:]).stdout, line
        assert python("-c", *blocks("docs/guide.md", "python"), **where).stdout.startswith("[{'label': 'blue jay'")
        hub.shutdown()


def test_the_export_page(photos, checkpoints, capsys):
    assert main(["learn", "birds", "photos/january", "--model_name_or_path", checkpoints["siglip"]]) == 0
    for line in "".join(blocks("docs/export.md", "bash")).splitlines():
        assert main(shlex.split(line)[1:]) == 0
    for code in blocks("docs/export.md", "python"):
        exec(code, {})
    ours, plain = capsys.readouterr().out.splitlines()[-2:]
    assert ours.startswith("[[{'label': 'jay'") and plain == "jay"


def test_the_conv_nets_page(photos, capsys):
    for line in "".join(blocks("docs/conv-nets.md", "bash")).splitlines():
        assert main(shlex.split(line)[1:]) == 0
    exec(*blocks("docs/conv-nets.md", "python"), {})
    assert capsys.readouterr().out.endswith("\njay\n")


def test_the_sweep_examples(tmp_path, capsys):
    (tmp_path / "a.yaml").write_text(*blocks("docs/experiments.md", "yaml"))
    assert len(expand([str(tmp_path / "a.yaml")], {}, {})) == 15
    assert main([*shlex.split(blocks("docs/experiments.md", "bash")[0].splitlines()[0])[1:], "--dry_run"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 6


def test_every_link_leads_to_a_page_and_a_heading():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md"), *(ROOT / "model_cards").rglob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert target.exists(), (page, path)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                anchor
            )


def test_the_recipe_example(tmp_path):
    (tmp_path / "a.yaml").write_text(*blocks("docs/settings.md", "yaml"))
    values = load_recipe(str(tmp_path / "a.yaml")).values
    assert (values["learning_rate"], values["method_args"]["zeta"], values["label_column"]) == (5e-4, 10, "fine_label")


def test_the_tables_and_cards_are_those_of_the_committed_results():
    written = dict(runpy.run_path(ROOT / "scripts/write_results.py")["texts"]())
    assert ROOT / "model_cards/cifar100_superclass/gpcns/README.md" in written
    assert [path for path, text in written.items() if path.read_text() != text] == []


def test_the_table_of_defaults_is_that_of_the_code():
    assert runpy.run_path(ROOT / "scripts/write_settings.py")["page"]() == (ROOT / "docs/settings.md").read_text()


def test_the_backbones_page(photos, checkpoints):
    for line in blocks("docs/backbones.md", "bash")[0].splitlines():
        words = shlex.split(line.replace("facebook/dinov2-small", checkpoints["dinov2"]))[1:]
        assert main(words + ["--model_name_or_path", checkpoints["siglip"]] * ("dinov2" not in line)) == 0
