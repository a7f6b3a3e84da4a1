"""Folders and tables as archives unpack them: each gives its true labels, or is refused."""

import json
import random
from pathlib import Path

import pytest

from hf_nullspace import UsageError
from hf_nullspace.classifier.task_data import TaskData
from hf_nullspace.data.reading import Reading
from tests.data.trees import make_files, read

PETS = {"images/1.jpg": "cat", "images/2.jpg": "dog", "images/3.jpg": "cat"}
ROWS = "images/1.jpg,cat\nimages/2.jpg,dog\nimages/3.jpg,cat\n"
CLEAN = f"file_name,label\n{ROWS}"


def under(folder, *classes):
    return {f"{folder}/{name}/{index}.jpg".lstrip("/"): name for name in classes for index in range(2)}


def pets(folder):
    return under(folder, "cat", "dog")


LAYOUTS = {
    "wrappers": (pets("archive/PetImages"), {}, ["archive/readme.txt", "cover.png", "__MACOSX/a/b.jpg"], {}),
    "one class": (under("data", "robin"), {}, [], {}),
    "images and annotations": (pets("images"), {}, ["annotations/cat/1.xml"], {}),
    "doubled splits": (pets("seg_train/seg_train"), pets("seg_test/seg_test"), ["seg_pred/seg_pred/1.jpg"], {}),
    "named sets": (pets("Training Set"), pets("TEST_SET"), ["single_prediction/1.jpg"], {}),
    "unlabelled test": (pets("x/Train"), pets("x/Val"), ["x/test/1.jpg"], {}),
    "unknown test": (pets("train"), pets("valid"), ["test/unknown/1.jpg"], {}),
    "a copy inside": (pets("train"), pets("test"), list(pets("xray/train")), {}),
    "unlabelled folder": (pets(""), {}, ["Unlabeled/1.jpg"], {}),
    "words of splits": (under("", "test tube", "train station", "train", "bus", "extra", ".22 LR"), {}, [], {}),
    "splits in classes": (
        {"cat/train/1.jpg": "cat", "dog/train/1.jpg": "dog"},
        {"cat/test/1.jpg": "cat", "dog/test/1.jpg": "dog"},
        [],
        {},
    ),
    "tiny imagenet": (
        {"t/train/n01/images/a.JPEG": "n01", "t/train/n02/images/b.JPEG": "n02"},
        {"t/val/images/val_0.JPEG": "n02", "t/val/images/val_1.JPEG": "n01"},
        ["t/train/n01/n01_boxes.txt", "t/words.txt", "t/test/images/test_0.JPEG"],
        {"t/val/val_annotations.txt": "val_0.JPEG\tn02\t0\t3\t4\t6\nval_1.JPEG\tn01\t5\t5\t7\t9\n"},
    ),
    "roboflow": (
        {"train/a.jpg": "cat", "train/b.jpg": "dog"},
        {"valid/d.jpg": "dog"},
        ["train/c.jpg", "test/e.jpg", "README.roboflow.txt"],
        {
            "train/_classes.csv": "filename, Unlabeled, cat, dog\na.jpg, 0, 1, 0\nb.jpg, 0, 0, 1\nc.jpg, 1, 0, 0\n",
            "valid/_classes.csv": "filename, dog\nd.jpg, 1\n",
            "test/_classes.csv": "filename, cat, dog\ne.jpg, 0, 0\n",
        },
    ),
    "kaggle ids": (
        {"train/1.png": "frog", "train/2.png": "deer"},
        {},
        ["test/1.png", "test/2.png"],
        {"trainLabels.csv": "id,label\n1,frog\n2,deer\n", "sampleSubmission.csv": "id,label\n1,cat\n2,cat\n"},
    ),
    "kaggle tables": (
        {"train_images/a.png": "0", "train_images/b.png": "4"},
        {"train_images/c.png": "4"},
        ["test_images/d.png"],
        {
            "train.csv": "id_code,diagnosis\na,0\nb,4\n",
            "val.csv": "id_code,diagnosis\nc,4\n",
            "test.csv": "id_code\nd\n",
        },
    ),
    "a split column": (
        {"a.jpg": "cat", "b.jpg": "dog"},
        {"c.jpg": "cat"},
        [],
        {"sports.csv": "class id,filepaths,labels,data set\n0,a.jpg,cat,train\n1,b.jpg,dog,train\n0,c.jpg,cat,Test\n"},
    ),
    "batches": (
        {"may/a.jpg": "cat", "june/a.jpg": "dog", "june/b.jpg": "cat"},
        {},
        [],
        {"labels.csv": "path,class\nmay/a.jpg,cat\njune/a.jpg,dog\njune/b.jpg,cat\n"},
    ),
    "another header": (
        {"snaps/1.jpg": "cat", "snaps/2.jpg": "dog", "snaps/3.jpg": "cat"},
        {},
        [],
        {"metadata.csv": CLEAN.replace("label", "animal").replace("images", "snaps")},
    ),
    "samples": (pets("pets"), {}, ["samples/1.jpg"], {}),
    "captions": (pets(""), {}, [], {"metadata.csv": "file_name,text\ncat/0.jpg,a cat\ndog/0.jpg,a dog\n"}),
    "a stale list": (pets(""), {}, [], {"labels.csv": "file,label\ncat/0.jpg,cat\ndog/0.jpg,dog\n"}),
    "a table inside": (PETS, {}, [], {"images/metadata.csv": CLEAN.replace("images/", "")}),
    "a table apart": (PETS, {}, [], {"annotations/labels.csv": CLEAN}),
    "no header": (PETS, {}, [], {"train.txt": ROWS.replace(",", " ")}),
    "jsonl": (
        PETS,
        {},
        ["images/4.jpg"],
        {
            "metadata.jsonl": "\n".join(
                json.dumps({"file_name": name, "label": label})
                for name, label in [*PETS.items(), ("images/4.jpg", None)]
            )
        },
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_real_layout_gives_its_labels(name, tmp_path):
    train, test, others, texts = LAYOUTS[name]
    make_files(tmp_path, *train, *test, *others, texts=texts)
    assert read(tmp_path) == train
    assert not test or read(tmp_path, test=True) == test


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "a mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "header case": f" File_Name , LABEL\n{ROWS}",
    "empty rows": "\n,\n" + CLEAN.replace("\n", "\n,\n\n"),
    "a title": f"sep=,\nPets, by hand\nOur photos,\n\n{CLEAN}",
    "backslashes": CLEAN.replace("images/", ".\\images\\"),
    "another machine": CLEAN.replace("images/", "C:\\Users\\me\\images\\"),
    "bare names": CLEAN.replace("images/", "").replace(".jpg", ""),
    "an index": ",label,image\n0,cat,1.jpg\n1,dog,2.jpg\n2,cat,3.jpg\n",
    "label case": CLEAN + "images/1.jpg,CAT\n",
    "repeats": CLEAN + CLEAN,
    "markers": CLEAN + "".join(f"images/4.jpg,{marker}\n" for marker in ("", "-1", "Unlabelled", "#N/A")),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_reads_as_a_clean_one(form, tmp_path):
    make_files(tmp_path, *PETS, "images/4.jpg", texts={"metadata.csv": SAVED[form]})
    assert read(tmp_path) == read(tmp_path, label_column="label") == read(tmp_path / "metadata.csv") == PETS


@pytest.mark.parametrize(
    ("files", "table", "message", "flags", "classes"),
    [
        (PETS, None, "no labels for the images in images/", {"class_folders": "top"}, {"images"}),
        (["train/1.jpg", "test/1.jpg"], None, "no class folders", {"class_folders": "top"}, {"train", "test"}),
        ([*pets(""), "test/1.jpg"], None, "images in test/", {"class_folders": "top"}, {"cat", "dog", "test"}),
        (under("robin", "2019", "2020"), None, "may be one class", {"class_folders": "top"}, {"robin"}),
        ([*pets("colour"), *pets("grey")], None, "either level", {"class_folders": "innermost"}, {"cat", "dog"}),
        ([*pets("train"), *pets("more")], None, "split or a class", {"class_folders": "top"}, {"train", "more"}),
        (pets("test"), None, "no 'train' split", {"split": "Test"}, {"cat", "dog"}),
        (PETS, CLEAN.replace("dog", "None"), "--no_label", {"no_label": ""}, {"cat", "None"}),
        (PETS, CLEAN.replace("dog", "NA"), "--no_label", {"no_label": ["na"]}, {"cat"}),
        (PETS, "file,a,b\n1.jpg,x,u\n2.jpg,x,u\n", "--label_column", {"label_column": "B"}, {"u"}),
        (PETS, "file,label\n1.jpg,0.5\n2.jpg,1.5\n", "numbers such as", {"label_column": "label"}, {"0.5", "1.5"}),
        (PETS, "filename,cat,dog\n1.jpg,1,1\n2.jpg,0,1\n", "line 2: '1.jpg' has several labels", None, None),
        (PETS, "file,label\n1.jpg,a\n2.jpg,b\n3.jpg,a b\n", "gives 3.jpg several labels", None, None),
        (PETS, CLEAN + "1.jpg,dog\n", "line 5: '1.jpg' has several labels", None, None),
        (PETS, "filename,cat,dog\n1.jpg,x,0\n2.jpg,0,1\n3.jpg,1,0\n", "Line 2 .* has x", None, None),
        (["snaps/1.jpg", "labels.xlsx"], None, "labels.xlsx, which is no CSV", {"class_folders": "top"}, {"snaps"}),
        (PETS, "filename,cat,dog\ngone,1,0\n2.jpg,0,1\n3.jpg,1,0\n", "line 2: 'gone' is not among", None, None),
        (PETS, CLEAN + "9.jpg,dog\n", "line 5: '9.jpg' is not among", None, None),
        (PETS, CLEAN.replace("dog", "dog, old"), "Line 3 .* more cells", None, None),
        (PETS, CLEAN.replace("dog", "café").encode("cp1252"), "not UTF-8", None, None),
        (
            pets(""),
            "file,label\ncat/0.jpg,dog\ncat/1.jpg,cat\n",
            "different classes",
            {"class_folders": "top"},
            {"cat", "dog"},
        ),
    ],
)
def test_what_is_ambiguous_is_refused_and_a_flag_settles_it(files, table, message, flags, classes, tmp_path):
    name = "guesses.csv" if message == "different classes" else "metadata.csv"
    make_files(tmp_path, *files, texts=table and {name: table})
    with pytest.raises(UsageError, match=message):
        read(tmp_path)
    assert not flags or set(read(tmp_path, **flags).values()) == classes


def test_swallowed_subfolders_and_skipped_files_are_reported(tmp_path):
    files = ["Fruit/Apple/Gala/1.jpg", "Fruit/Lemon/1.j2k", "Milk/1.jpg", "Milk/more.zip", ".old/1.jpg"]
    found = "\n".join(TaskData.read(make_files(tmp_path, *files), Reading()).found)
    assert "Read 3 images of 2 classes, from class folders." in found and "subfolders: Fruit (2)." in found
    assert "Skipped 2 files: .old, Milk/more.zip." in found
    assert list(read(tmp_path, class_folders="innermost").values()) == ["Gala", "Lemon", "Milk"]


def random_tree(root, rng):
    """Writes a dataset, and returns the true labels of its training and test images."""
    classes = rng.sample(
        ["cat", "Dog", "test tube", "train", "007", "no", "猫", "a, b", "valid ticket"], rng.randint(2, 4)
    )
    base = Path(*rng.sample(["archive", "Pets v2", "data", "download (1)"], rng.randint(0, 3)))
    splits = rng.choice([[""], [""], ["train"], ["train", "test"], ["Training", "VAL"], ["seg_train", "seg_test"]])
    kind = rng.choice(["folders", "nested", "metadata.csv", "metadata.jsonl", "_classes.csv", "labels.csv"])
    clutter = [".DS_Store", "Thumbs.db", "notes.txt", "notes.csv", "more.zip", "__MACOSX/a.jpg", "._a.jpg"]
    truths, texts, others = [], {}, []
    for split in splits:
        labels = [*classes, *rng.choices(classes, k=3), *[None] * rng.randint(0, 1)]
        rows, folder = {}, rng.choice(["", "images/"])
        for index, label in enumerate(labels):
            name = f"{rng.choice(['', 'train_', 'val-', 'IMG '])}{index}.{rng.choice(['jpg', 'PNG'])}"
            place = {"folders": f"{label or 'unlabeled'}/", "nested": f"{label or 'unlabeled'}/images/"}
            rows[place.get(kind, folder) + name] = label
        if kind.endswith("jsonl"):
            lines = [json.dumps({"file_name": name, "label": label}) for name, label in rows.items()]
        else:
            cells = [["file_name", "Label"], *([name, rows[name] or rng.choice(["", "-1"])] for name in rows)]
            if kind == "_classes.csv":
                flags = ([name, *(int(rows[name] == c) for c in [*classes, None])] for name in rows)
                cells = [["filename", *classes, "Unlabeled"], *flags]
            lines = [*rng.choice([[], ["Our labels", ""]])]
            lines += map(rng.choice([",", ";", "\t"]).join, ([f'"{cell}"' for cell in row] for row in cells))
        if "." in kind:
            texts[str(base / split / kind)] = "\n".join(lines)
        paths = {str(base / split / name): label for name, label in rows.items()}
        truths.append({path: label for path, label in paths.items() if label})
        others += [*paths, *(str(rng.choice(Path(path).parents) / rng.choice(clutter)) for path in paths)]
    make_files(root, *others, texts=texts)
    return truths[0], truths[-1]


def test_a_random_tree_gives_exactly_its_true_labels_or_is_refused(tmp_path):
    refused = []
    for seed in range(150):
        root = tmp_path / str(seed)
        truth = random_tree(root, random.Random(seed))
        try:
            assert (read(root), read(root, test=True)) == truth, seed
        except UsageError as error:
            refused.append((seed, str(error)))
    assert len(refused) <= 3, refused
