import numpy as np
import pytest
from datasets import ClassLabel, Dataset, DatasetDict

from hf_nullspace import UsageError, split_tasks
from hf_nullspace.data.splits import carve_test_split


def table(num_classes=7, train=6, test=3):
    """Each row says in `truth` which class it belongs to."""

    def split(count):
        labels = list(range(num_classes)) * count
        rows = {"row": list(range(len(labels))), "truth": [f"c{label}" for label in labels], "label": labels}
        return Dataset.from_dict(rows).cast_column("label", ClassLabel(names=[f"c{i}" for i in range(num_classes)]))

    return DatasetDict({"train": split(train), "test": split(test)})


def classes(tasks):
    return [task["train"].features["label"].int2str(sorted(set(task["train"]["label"]))) for task in tasks]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"num_tasks": 3}, [[0, 1, 2], [3, 4], [5, 6]]),
        ({"num_tasks": 3, "initial_classes": 4}, [[0, 1, 2, 3], [4, 5], [6]]),
        ({"num_tasks": 1, "initial_classes": 7}, [[0, 1, 2, 3, 4, 5, 6]]),
        ({"num_tasks": 2, "class_order": [6, 0, 3]}, [[6, 0], [3]]),
        ({"num_tasks": 2, "class_order": ["c5", "c1", "c2"], "max_classes": 2}, [[5], [1]]),
    ],
)
def test_classes_of_each_task(options, expected):
    assert classes(split_tasks(table(), **options)) == [[f"c{i}" for i in task] for task in expected]


def test_a_seed_gives_the_published_order():
    first = split_tasks(table(100, 1, 1), 20, class_order=1993)[0]
    assert classes([first]) == [["c68", "c56", "c78", "c8", "c23"]]


@pytest.mark.parametrize("seed", range(8))
def test_tasks_partition_the_rows_and_labels_are_positions(seed):
    rng = np.random.default_rng(seed)
    num_classes = int(rng.integers(2, 15))
    dataset = table(num_classes)
    dataset["train"] = dataset["train"].shuffle(seed)
    tasks = split_tasks(dataset, int(rng.integers(1, num_classes + 1)), class_order=seed)

    for name, split in dataset.items():
        assert sorted(row for task in tasks for row in task[name]["row"]) == list(range(len(split)))
        assert [label for task in tasks for label in sorted(set(task[name]["label"]))] == list(range(num_classes))
        for task in tasks:
            assert task[name].features["label"].int2str(task[name]["label"][:]) == task[name]["truth"][:]
    sizes = [len(names) for names in classes(tasks)]
    assert max(sizes) - min(sizes) <= 1


def test_samples_are_seeded_nested_and_independent_of_the_order():
    def rows(limit, **options):
        (task,) = split_tasks(table(train=30), 1, max_train_per_class=limit, max_eval_per_class=2, **options)
        assert (len(task["train"]), len(task["test"])) == (7 * limit, 14)
        return set(task["train"]["row"])

    assert rows(3) == rows(3, class_order=5) < rows(6)
    assert rows(3) != rows(3, seed=1)


def test_text_labels_are_numbered_across_splits_and_renamed():
    dataset = {
        "train": Dataset.from_dict({"kind": ["cra", "bee", "ant"]}),
        "test": Dataset.from_dict({"kind": ["cra"]}),
    }
    (task,) = split_tasks(dataset, 1, rename_classes={"cra": "crab", "absent": "x"})
    assert task["test"].features["kind"].names == ["ant", "bee", "crab"]
    assert task["test"]["kind"][:] == [2]


def test_held_out_rows_are_not_trained_on():
    splits = carve_test_split(table(train=10)["train"], "label", 3, seed=0)
    assert np.bincount(splits["test"]["label"][:]).tolist() == [3] * 7
    assert sorted([*splits["train"]["row"], *splits["test"]["row"]]) == list(range(70))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_tasks": 8}, "more than the 7 classes"),
        ({"num_tasks": 0}, "num_tasks=0"),
        ({"num_tasks": 3, "initial_classes": 6}, "initial_classes=6"),
        ({"num_tasks": 1, "class_order": [0, 7]}, "the id 7"),
        ({"num_tasks": 1, "class_order": [1, 1]}, r"repeats \['c1'\]"),
        ({"num_tasks": 1, "class_order": ["c11"]}, "Did you mean 'c1'"),
        ({"num_tasks": 1, "label_column": "lable"}, "Did you mean 'label'"),
        ({"num_tasks": 1, "rename_classes": {"c1": "C0 "}}, "differ only in case"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        split_tasks(table(), **options)


def test_unlabelled_rows_are_refused():
    dataset = table()
    dataset["test"] = dataset["test"].map(lambda row: {"label": -1})
    with pytest.raises(UsageError, match="'test' has rows with no label"):
        split_tasks(dataset, 2)


def test_splits_that_number_their_classes_differently_are_matched_by_name():
    def split(*names):
        return Dataset.from_dict({"label": range(len(names))}).cast_column("label", ClassLabel(names=list(names)))

    (task,) = split_tasks({"train": split("ant", "bee", "cow"), "test": split("cow", "ant")}, 1)
    assert task["test"]["label"][:] == [2, 0]
