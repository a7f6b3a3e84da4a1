"""Folders as people really have them, through the commands and through Python."""

import json
import shutil
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import ModelCard
from PIL import Image, ImageOps
from transformers import AutoModel

from hf_nullspace import ContinualClassifier, UsageError
from hf_nullspace.data import names
from hf_nullspace.registry import METHODS, PRETRAINED
from tests.support import (
    COLOURS,
    colour_image,
    everything_in,
    photo_folder,
    python,
    start,
    state_of,
)

KINDS = ["soft_nullspace", "dmnsp", "rapf", "er_res"]
"""One method for each way in which images reach a model."""
each_kind = pytest.mark.parametrize("method", KINDS)
every_method = pytest.mark.parametrize("method", METHODS)


def base_for(method, clip):
    return clip if PRETRAINED in METHODS[method].backbones else "lenet"


def best(classifier, images):
    return [row[0]["label"] for row in classifier.predict(images, top_k=1)]


def fresh(colour, count=10):
    rng = np.random.default_rng(1)
    return [colour_image(colour, rng, (30, 40)) for _ in range(count)]


def sized_folder(root, counts):
    rng = np.random.default_rng(0)
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            colour_image(name, rng, (30, 40)).save(root / name / f"{index}.png")
    return root


@every_method
def test_ids_stay_and_another_spelling_is_the_same_class_or_is_refused(method, clip, tmp_path):
    classifier = start(base_for(method, clip), method, max_steps=1)
    classifier.learn(photo_folder(tmp_path / "1", {"café": "red", "dog": "green", "fox": "blue"}, 2), assess=False)
    classifier.learn(photo_folder(tmp_path / "2", {"ant": "black", "bee": "yellow"}, 2), assess=False)
    more = photo_folder(tmp_path / "3", {" Dog ": "green", unicodedata.normalize("NFD", "CAFÉ"): "red"}, 2)
    if METHODS[method].head in ("rapf", "clap4clip", "proof") or classifier.manifest.head.needs_task:
        with pytest.raises(UsageError, match="cannot add images"):
            classifier.learn(more)
    else:
        assert classifier.learn(more, assess=False).images_per_class == {"dog": 2, "café": 2}
    assert classifier.classes == ["café", "dog", "fox", "ant", "bee"]


@pytest.mark.parametrize("min_images", [250, 0], ids=["head", "adapters"])
def test_one_more_class_is_learned_and_swallows_no_other(min_images, clip, tmp_path):
    classifier = ContinualClassifier.from_base(clip, method_args={"min_images": min_images})
    first, *others, last = COLOURS
    classifier.learn(sized_folder(tmp_path / "1", {first: 10}))
    assert best(classifier, fresh(first, 1)) == [first]
    classifier.learn(sized_folder(tmp_path / "2", dict.fromkeys(others, 10)))
    classifier.learn(sized_folder(tmp_path / "3", {last: 10}))
    assert {name: set(best(classifier, fresh(name))) for name in COLOURS} == {name: {name} for name in COLOURS}


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    return sized_folder(tmp_path_factory.mktemp("uneven"), {"red": 1, "green": 2, "blue": 200})


@every_method
def test_classes_of_very_different_sizes_give_finite_statistics(method, clip, uneven):
    classifier = start(base_for(method, clip), method, max_steps=2)
    classifier.learn(uneven, assess=False)
    assert all(tensor.isfinite().all() for tensor in state_of(classifier).values())


@pytest.mark.parametrize("min_images", [250, 0], ids=["head", "adapters"])
def test_a_large_class_does_not_win_by_its_size(min_images, clip, uneven):
    classifier = ContinualClassifier.from_base(clip, method_args={"min_images": min_images})
    classifier.learn(uneven)
    assert all(set(best(classifier, fresh(name))) == {name} for name in ("red", "green", "blue"))


def test_every_image_is_found_under_its_class_and_clutter_is_not(command, clip):
    classes = dict(zip(["bus", "train", "test tube", "007", "no", "Ünïcode 猫"], COLOURS, strict=True))
    root = photo_folder(Path("photos"), classes, 2)
    greens = iter(fresh("green", 8))
    for name in ("val_1.jpg", "UPPER.JPG", "2019/may/a.jpeg", "download", "a.jpg_large", "b.webp", "c.tiff", "d.gif"):
        (root / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        next(greens).save(root / "train" / name, None if name[1] == "." and "_" not in name else "JPEG")
    for folder in (root, root / "bus"):
        for name in (".DS_Store", "Thumbs.db", "._a.jpg", "notes.txt", "__MACOSX/a.jpg", ".ipynb_checkpoints/a.jpg"):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text("clutter")

    lines = command("learn", "model", root, "--model_name_or_path", clip).out.splitlines()[1:7]
    shown = {name: int(count) for name, count, *_ in (line.rsplit(maxsplit=3) for line in lines)}
    assert shown == dict.fromkeys(classes, 2) | {"train": 10}
    assert json.loads(command("info", "model", "--json").out)["classes"] == sorted(classes)
    rows = json.loads(command("predict", "model", root, "--json").out)
    assert len(rows) == 20 and all(Path(row["path"]).parts[1] == row["predictions"][0]["label"] for row in rows)
    (root / "empty").mkdir()
    assert "hold no image: empty" in command("learn", "model", root, status=2).err


def test_training_and_prediction_see_the_same_upright_image(clip, tmp_path):
    exif, upright = Image.Exif(), Image.linear_gradient("L").resize((40, 60)).convert("RGB")
    exif[0x0112] = 6
    for name, image in {"down": upright, "up": ImageOps.flip(upright)}.items():
        (tmp_path / name).mkdir()
        turned = image.transpose(Image.Transpose.ROTATE_90)
        turned.save(tmp_path / name / "a.JPG", exif=exif)
        turned.convert("CMYK").save(tmp_path / name / "b.tif", exif=exif)
        image.convert("P").save(tmp_path / name / "c.gif")
        image.convert("L").save(tmp_path / name / "d.bmp")
        Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 257).save(tmp_path / name / "e.png")
    classifier = ContinualClassifier.from_base(clip)
    classifier.learn(tmp_path)
    assert best(classifier, [upright, ImageOps.flip(upright)]) == ["down", "up"]
    assert classifier.evaluate(tmp_path)["accuracy"] == 100


@each_kind
def test_all_unreadable_images_are_named_before_anything_trains(method, command, clip, monkeypatch):
    monkeypatch.setattr("transformers.Trainer.train", lambda *_: pytest.fail("it trained"))
    Path("one/cat/empty.jpg").touch()
    Path("one/dog/cut.jpg").write_bytes(Path("one/dog/5.jpg").read_bytes()[:-200])
    Path("one/dog/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    Path("one/dog/script.png").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    Path("one/dog/gone.png").symlink_to("absent.png")
    error = command(
        "learn", "m", "one", "--model_name_or_path", base_for(method, clip), "--method", method, status=2
    ).err
    assert "5 of the images" in error and not Path("m").exists()
    assert all(name in error for name in ("empty.jpg", "cut.jpg", "phone.HEIC", "script.png", "gone.png"))


def test_names_that_mean_nothing_or_differ_late_and_mirror_images_are_told_apart(clip, tmp_path):
    rng, long, base = np.random.default_rng(0), "a " * 100, shutil.copytree(clip, tmp_path / ".base")
    model = AutoModel.from_pretrained(clip)
    model.vision_model.embeddings.position_embedding.weight.data *= 30  # at random, it hardly sees where a patch is
    model.save_pretrained(base)

    def halves(left, right):
        return Image.fromarray(np.hstack([colour_image(left, rng, (32, 16)), colour_image(right, rng, (32, 16))]))

    classes = {
        "sku-1042": ("red", "blue"),
        "sku-1043": ("blue", "red"),
        f"{long}x": ("green", "green"),
        f"{long}y": ("black", "black"),
    }
    for name, colours in classes.items():
        (tmp_path / name).mkdir()
        for index in range(70):  # enough for the adapters to train
            halves(*colours).save(tmp_path / name / f"{index}.png")
    classifier = ContinualClassifier.from_base(base, method_args={"min_gain": 0})
    assert classifier.learn(tmp_path).steps
    assert best(classifier, [halves(*colours) for colours in classes.values()] * 5) == list(classes) * 5


def png_header(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(10**6))) + chunk(b"IEND", b"")


def test_a_huge_image_is_refused_under_a_memory_cap_and_a_200_megapixel_photo_is_read(command, model):
    Image.new("L", (16320, 12240), 128).save("phone.jpg")
    for side in (40_000, 16_000):
        Path(f"{side}.png").write_bytes(png_header(side))
    capped = "import resource, sys; from hf_nullspace.cli import main; "
    capped += "resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)); sys.exit(main())"
    process = python("-c", capped, "predict", model, "40000.png", "16000.png", "phone.jpg", status=2, cwd=".")
    assert process.stdout.startswith("phone.jpg\t")
    assert "40000.png: " in process.stderr and "16000 × 16000 pixels are over the limit" in process.stderr


def test_too_many_classes_are_refused(command, model, monkeypatch):
    monkeypatch.setattr(names, "MAX_CLASSES", 3)
    assert "4 classes are over the limit of 3" in command("learn", model, "two", status=2).err


def test_names_stay_text_in_prompts_cards_and_the_terminal(command, clip):
    classes = ["=1+1", "<b>x<\\b>", "a|b", "50%_off", "$x$", "{0}", "{}", "<s>", "```\n# x", "\x1b[2Jwiped"]
    photo_folder(Path("odd"), dict.fromkeys(classes, "red"), 1)
    printed = command("learn", "model", "odd", "--model_name_or_path", clip).out
    printed += command("info", "model").out + command("evaluate", "model", "odd").out
    assert len(command("predict", "model", "odd").out.splitlines()) == len(classes)
    assert "\x1b" not in printed and "\\x1b[2Jwiped" in printed and "\n# x" not in printed

    classifier = ContinualClassifier.from_pretrained("model")
    prompts = dict(zip(classifier.classes, classifier.manifest.prompts, strict=True))
    assert prompts == {name: f"a bad photo of a {name.replace('_', ' ')}." for name in classes}
    assert (classifier.backbone.text.tokenize([prompts["<s>"]]) == 2).sum() == 1
    outside_code = "".join(ModelCard.load("model/README.md").text.split("\n```")[::2])
    assert not any(name in outside_code for name in classes)


def test_learning_the_same_images_again_counts_them_once(command, model):
    command("learn", model, "two")
    before = everything_in(Path(model))
    assert "Nothing changed" in command("learn", model, Path("two").rename("moved")).out
    assert everything_in(Path(model)) == before
    fresh("green", 1)[0].save("moved/ant/0.jpg")
    assert "Updated" in command("learn", model, "moved").out
