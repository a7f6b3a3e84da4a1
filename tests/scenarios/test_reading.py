"""The reader of labelled images, through the commands."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from hf_nullspace import ContinualClassifier
from tests.support import photo_folder


def test_learn_evaluate_and_train_read_one_download_alike_and_say_what_they_found(command, clip):
    for split in ("Train", "Valid"):
        root = photo_folder(Path("zip/pets", split), {"a": "red", "b": "blue"}, 3)
        rows = [f"{path.relative_to(root)};{'cat' if path.parent.name == 'a' else 'dog'}" for path in root.glob("*/*")]
        (root / "metadata.csv").write_text("\n".join(["file_name;Breed", *rows]))
    shutil.copytree("one/cat", "zip/pets/test")
    Path("zip/pets/more.zip").touch()

    learned = command("learn", "m", "zip", "--model_name_or_path", clip, "--no_label", "").out
    assert "Read 6 images of 2 classes in the split train, from the table metadata.csv." in learned
    assert "Splits that were not read: valid, test." in learned and "Skipped 1 file: pets/more.zip." in learned
    result = json.loads(command("evaluate", "m", "zip", "--json", "--label_column", "breed").out)
    assert result["per_class"] == {"cat": 100, "dog": 100} and "The split test has no labels." in result["data"]

    flags = ["--model_name_or_path", clip, "--dataset_name", "zip", "--num_tasks", 2, "--method", "zero_shot"]
    Path("r.yaml").write_text("test_split: val")
    assert "6 images of 2 classes in the split valid" in command("train", "r.yaml", *flags, "--output_dir", "run").err
    assert json.loads(Path("run/results.json").read_text())["tasks"] == [["cat"], ["dog"]]
    assert "already finished" in command("train", "run/recipe.yaml").err


def test_training_images_give_no_result_for_the_card(clip, tmp_path):
    def results(data, eval_data):
        classifier = ContinualClassifier.from_base(clip)
        classifier.learn(tmp_path / data, eval_data=tmp_path / eval_data)
        return classifier.manifest.results

    photo_folder(tmp_path / "d/train", {"cat": "red", "dog": "blue"})
    shutil.copytree(tmp_path / "d/train", tmp_path / "copy")
    assert not results("d", "d") and not results("d", "copy")
    Image.new("RGB", (9, 9), "red").save(tmp_path / "copy/cat/new.png")
    assert results("d", "copy")[0].num_images == 1


def test_predict_takes_arrays_tensors_and_open_files(command, model):
    classifier, path = ContinualClassifier.from_pretrained(model), Path("one/cat/0.jpg")
    pixels, expected = np.array(Image.open(path)), classifier.predict(path)
    with path.open("rb") as file:
        for image in (pixels, torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255, file):
            assert classifier.predict(image) == expected
