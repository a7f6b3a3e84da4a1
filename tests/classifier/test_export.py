import json

import pytest
import torch

from hf_nullspace import UsageError
from hf_nullspace.registry import METHODS
from tests.contract.worker import ADAPTER_CASES
from tests.support import FAMILIES, photo_folder, python, scores, start

NO_EXPORT = ("ranpac", "trgp", "moe4adapters", "proof")
WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules["hf_nullspace"] = None
from transformers import pipeline
images, folders = json.loads(sys.argv[1]), sys.argv[2:]
print(json.dumps([pipeline("image-classification", f, trust_remote_code=True)(images, top_k=9) for f in folders]))
"""


def test_every_method_and_backbone_gives_the_same_scores_without_the_package(checkpoints, tasks, tmp_path):
    photos = photo_folder(tmp_path / "photos", {"a": "red", "b": "yellow"}, count=2)
    images, expected = sorted(map(str, photos.rglob("*.jpg"))), {}
    for method, family in ADAPTER_CASES:
        if method.startswith(NO_EXPORT) or (family == "siglip" and method not in ("dmnsp", "soft_nullspace", "rapf")):
            continue
        layers = [1] if METHODS[method].joint else None
        classifier = start(checkpoints[family], method, bf16=False, adapter_layers=layers)
        classifier.learn(tasks[0]), classifier.learn(tasks[1])
        if method == "soft_nullspace":  # a class with two means, and one with none
            classifier.merge_classes("green", "red")
            classifier.add_class("green") if family in FAMILIES else classifier.learn(tasks[0]["test"])
        # The guard may have kept no update, and the export's adapters must be tested all the same.
        adapter = {name: tensor + 0.02 * torch.randn_like(tensor) for name, tensor in classifier.state.weights.items()}
        classifier.state.weights.update(adapter)
        classifier.state.head["weight"].add_(
            0.1 * torch.randn_like(classifier.state.head["weight"])
        )  # and all features
        classifier.backbone.load_weights(adapter)
        folder = tmp_path / f"{method}_{family}"
        classifier.export(folder)
        expected[folder] = classifier.classes, scores(classifier, images), classifier.predict(images)
        assert not any(checkpoints[family].encode() in path.read_bytes() for path in folder.iterdir())

    env = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    answers = json.loads(python("-c", WITHOUT_THE_PACKAGE, json.dumps(images), *expected, cwd=tmp_path, env=env).stdout)
    for (folder, (classes, table, own)), rows in zip(expected.items(), answers, strict=True):
        actual = [[{p["label"]: p["score"] for p in row}[name] for name in classes] for row in rows]
        assert [row[0].get("unknown") for row in rows] == [answer.unknown for answer in own]
        assert [row[0].get("familiarity") for row in rows] == pytest.approx([a.familiarity for a in own], abs=1e-2)
        assert (torch.tensor(actual) - table).abs().max() < 1e-3, folder


def test_refusals(clip, tasks, tmp_path):
    classifier = start(clip)
    classifier.learn(tasks[0]["train"].select([0]))
    with pytest.raises(UsageError, match="needs two classes"):
        classifier.export(tmp_path)
    for method in NO_EXPORT:
        other = start(clip, method)
        other.learn(tasks[0]), other.learn(tasks[1])
        with pytest.raises(UsageError, match=r"has no export|does not fit"):
            other.export(tmp_path)
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(UsageError, match="is not empty"):
        classifier.export(tmp_path)
