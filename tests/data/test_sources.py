from collections import Counter

import datasets
import huggingface_hub
import pytest
from datasets import ClassLabel, Dataset

from hf_nullspace import UsageError
from hf_nullspace.classifier.task_data import TaskData
from hf_nullspace.data.columns import find_image_column, find_label_column
from hf_nullspace.data.reading import Reading
from hf_nullspace.data.sources import load_source
from tests.data.trees import make_files, read
from tests.support import CIFAR100, colours, needs_cifar


def counts(split):
    return Counter(split["label"][:])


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
def test_class_folders_under_splits(train, test, tmp_path):
    dataset = load_source(make_files(tmp_path, f"{train}/ant/1.png", f"{train}/bee/1.png", f"{test}/bee/1.png"))
    assert dataset["train"]["label"][:] == ["ant", "bee"]
    assert dataset[test.lower()]["label"][:] == ["bee"]


@pytest.mark.parametrize(
    "files",
    [
        ["train/a.png", "train/night/b.png", "bus/a.png"],
        ["train/night/a.png", "train/day/a.png", "bus/a.png", "car/a.png", "van/a.png"],
    ],
)
def test_a_class_named_train_may_have_subfolders(files, tmp_path):
    assert counts(load_source(make_files(tmp_path, *files))["train"])["train"] == 2


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.png"], "no class folders"),
        (["ant/a.png", "b.png"], "outside any class folder, such as b.png"),
        (["ant/a.png", "bee/notes.txt"], "hold no image: bee"),
        (["ant/" + "a/" * 65 + "a.png"], "more than 64 deep"),
        (["ant/caf\udce9.png"], "not UTF-8"),
    ],
)
def test_ambiguous_folders_are_refused(files, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read(make_files(tmp_path, *files))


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
        read(tmp_path)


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


def with_columns(**columns):
    split = colours(train=1)["train"].remove_columns("label")
    for name, values in columns.items():
        split = split.add_column(name, values)
    return split


FILES = [f"{index}.png" for index in range(6)]


@pytest.mark.parametrize(
    ("split", "classes"),
    [
        (lambda: with_columns(file_name=FILES, label=[True, False] * 3), ["False", "True"]),
        (lambda: with_columns(Label=["a", "b"] * 3, kind=[0] * 6).cast_column("kind", ClassLabel(1)), ["a", "b"]),
        (lambda: with_columns(file=FILES, species=["a", "b"] * 3, site=["x"] * 6), ["a", "b"]),
        (lambda: with_columns(label=["a", "", None, "Unlabeled", "-1", "b"]), ["a", "b"]),
        (lambda: with_columns(label=[0, 1, -1] * 2), ["0", "1"]),
        (
            lambda: with_columns(label=[0, 1, 2, -1, 2, 0]).cast_column(
                "label", ClassLabel(names=["a", "unlabeled", "b"])
            ),
            ["a", "b"],
        ),
    ],
)
def test_the_column_named_label_is_used_and_no_marker_is_a_class(split, classes):
    assert TaskData.read(split(), Reading()).classes == classes


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"file_name": FILES, "label": [0.5] * 6}, "'label' is a column of .*float"),
        ({"file_name": FILES, "label": [[0, 1]] * 6}, "'label' is a column of List"),
        ({"file_name": FILES}, "no column of labels"),
        ({"label": [1, -1] * 3}, "--no_label"),
    ],
)
def test_labels_of_another_type_are_refused(columns, message):
    with pytest.raises(UsageError, match=message):
        TaskData.read(with_columns(**columns), Reading())


def test_a_test_split_without_labels_gives_way_to_validation_or_is_named():
    data = colours(train=1, test=2)
    hidden = {"train": data["train"], "test": data["test"].map(lambda row: {"label": -1})}
    assert len(TaskData.read(hidden | {"Validation": data["test"]}, Reading(), test=True).labels) == 12
    with pytest.raises(UsageError, match="The split 'test' cannot be tested on"):
        TaskData.read(hidden, Reading(), test=True)


def test_other_splits_are_not_prepared_and_nothing_is_sent(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.load, "increase_load_count", lambda name: pytest.fail("a local load was counted"))
    shards = tmp_path / "download/copy/data"
    colours(train=1)["train"].to_parquet(shards / "train-00000-of-00001.parquet")
    (shards / "contrast-00000-of-00001.parquet").write_text("reading this would fail")
    task = TaskData.read(tmp_path / "download", Reading())
    assert len(task.classes) == 6 and "Splits that were not read: contrast." in task.found
    assert len(TaskData.read(shards / "train-00000-of-00001.parquet", Reading()).labels) == 6


def test_a_parquet_side_file_does_not_make_a_dataset_of_class_folders(tmp_path):
    files = [f"{name}/{'train_' * (index < 2)}{index}.png" for name in ("ant", "bee") for index in range(8)]
    for place in ("notes.parquet", "ant/notes.parquet"):
        Dataset.from_dict({"note": ["x"]}).to_parquet(make_files(tmp_path, *files) / place)
    assert Counter(read(tmp_path).values()) == {"ant": 8, "bee": 8}


def test_a_split_that_was_read_once_is_found_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name, split in colours(train=1).items():
        split.to_parquet(tmp_path / f"colours/data/{name}-00000-of-00001.parquet")
    labels = load_source(tmp_path / "colours")["train"]["label"][:]
    cached = load_source("colours")  # the cache knows a copy by its folder's name
    assert list(cached) == ["train"] and cached["train"]["label"][:] == labels
