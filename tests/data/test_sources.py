import numpy as np
import pytest
from PIL import Image

from hf_nullspace import UsageError
from hf_nullspace.data.columns import find_image_column, find_label_column
from hf_nullspace.data.sources import load_source
from tests.support import CIFAR100, colours, needs_cifar


def make_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(root / name, "PNG")
        if name.endswith(".txt"):
            (root / name).write_text("notes")
    return root


def counts(split):
    return dict(zip(split.features["label"].names, np.bincount(split["label"][:]).tolist(), strict=True))


def test_digits_have_a_fixed_split():
    first, second = load_source("digits"), load_source("digits")
    assert {name: len(split) for name, split in first.items()} == {"train": 1200, "test": 597}
    assert first["test"]["label"][:] == second["test"]["label"][:]
    assert first["train"].features["label"].names == list("0123456789")
    assert first["train"][0]["image"].size == (8, 8)


def test_local_copies(colours_on_disk, tmp_path):
    colours(test=5).save_to_disk(tmp_path)
    for source in (colours_on_disk, tmp_path):
        assert {name: len(split) for name, split in load_source(source).items()} == {"train": 48, "test": 30}


def test_class_folders_keep_names_that_look_like_splits(tmp_path):
    images = ["train/a.png", "test tube/val_1.JPG", "test tube/deep/b.webp", "007/a.png", "猫/a.png"]
    clutter = ["train/._a.png", "train/notes.txt", "__MACOSX/a.png", ".ipynb_checkpoints/a.png", ".DS_Store"]
    dataset = load_source(make_files(tmp_path, *images, *clutter))
    assert list(dataset) == ["train"]
    assert counts(dataset["train"]) == {"007": 1, "test tube": 2, "train": 1, "猫": 1}


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("Train", "Valid"), ("training", "Testing")])
def test_class_folders_under_splits_share_their_ids(train, test, tmp_path):
    dataset = load_source(make_files(tmp_path, f"{train}/ant/1.png", f"{train}/bee/1.png", f"{test}/bee/1.png"))
    assert dataset["train"].features["label"].names == ["ant", "bee"]
    assert dataset[test.lower()]["label"][:] == [1]


@pytest.mark.parametrize(
    "files", [["train/a.png", "train/night/b.png"], ["train/night/a.png", "train/day/a.png", "bus/day/a.png"]]
)
def test_a_class_named_train_may_have_subfolders(files, tmp_path):
    assert counts(load_source(make_files(tmp_path, *files))["train"])["train"] == 2


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.png"], "no class folders"),
        (["ant/a.png", "b.png"], "outside any class folder, such as b.png"),
        (["ant/a.png", "bee/notes.txt"], "hold no image: bee"),
        (["train/ant/a.png", "test/a.png"], "test has no class folders"),
        (["train/ant/a.png", "test/ant/a.png", "extra/ant/a.png"], "splits train, test, and beside them extra"),
        (["ant/" + "a/" * 65 + "a.png"], "more than 64 deep"),
        (["ant/caf\udce9.png"], "not UTF-8"),
    ],
)
def test_ambiguous_folders_are_refused(files, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        load_source(make_files(tmp_path, *files))


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        ("ant/again", "ant", "link to a folder that contains it"),
        ("ant/up", ".", "link to a folder that contains it"),
        ("ant/self", "ant/self", "ant/self: Too many levels"),
        ("bee", "unmounted", "bee: No such file"),
    ],
)
def test_a_link_that_loops_or_leads_nowhere_is_refused(link, target, message, tmp_path):
    (make_files(tmp_path, "ant/a.png") / link).symlink_to(tmp_path / target)
    with pytest.raises(UsageError, match=message):
        load_source(tmp_path)


def test_links_that_multiply_the_paths_to_a_folder_do_not_multiply_its_images(tmp_path):
    make_files(tmp_path, "data/ant/a.png", "0/a.png")
    for level in range(1, 31):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / f"{level}/{name}").symlink_to(tmp_path / str(level - 1))
    (tmp_path / "data/ant/more").symlink_to(tmp_path / "30")
    assert counts(load_source(tmp_path / "data")["train"]) == {"ant": 2}


@needs_cifar
def test_cifar100_leaves_a_choice_of_labels():
    features = load_source(CIFAR100)["train"].features
    assert find_image_column(features) == "img"
    with pytest.raises(UsageError, match=r"set label_column to one of \['fine_label', 'coarse_label'\]"):
        find_label_column(features)
