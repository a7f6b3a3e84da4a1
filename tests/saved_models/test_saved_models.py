"""Models that earlier code saved still open, predict the same, and go on learning."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from hf_nullspace import ContinualClassifier, UsageError
from hf_nullspace.classifier.model_files import FORMAT_VERSION
from tests.support import scores, task_of


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_kind_of_model(version, tasks, tmp_path, subtests):
    shutil.unpack_archive(Path(__file__).with_name(f"format_{version}.tar.xz"), tmp_path, filter="data")
    images = sorted(tmp_path.glob("*.png"))
    for method, expected in json.loads((tmp_path / "scores.json").read_text()).items():
        with subtests.test(method):
            base = None if (tmp_path / method / "model.safetensors").exists() else tmp_path / "base"
            classifier = ContinualClassifier.from_pretrained(tmp_path / method, base_model=base)
            actual = scores(classifier, images, task_of(classifier, 1))
            torch.testing.assert_close(actual, torch.tensor(expected), atol=1e-3, rtol=0)
            classifier.learn(tasks[2]["train"].select(range(4)), assess=False)
            assert classifier.classes == ["red", "green", "blue", "yellow", "black", "white"]


def test_a_gaussian_head_of_format_1_can_be_corrected(tasks, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format_1.tar.xz"), tmp_path, filter="data")
    manifest = tmp_path / "soft_nullspace/nullspace_config.json"
    values = json.loads(manifest.read_text())
    values["tasks"][1].append("red")  # as if it had gained images, which format 1 pooled
    manifest.write_text(json.dumps(values))
    classifier = ContinualClassifier.from_pretrained(manifest.parent, base_model=tmp_path / "base")
    assert classifier.predict(tmp_path / "0.png")[0].familiarity is None
    with pytest.raises(UsageError, match="cannot be told apart"):
        classifier.forget(1)
    classifier.forget(1, "yellow"), classifier.merge_classes("red", "green")
    answer = classifier.predict(tmp_path / "0.png")[0]
    assert classifier.classes == ["green", "blue"] and answer[0]["label"] == "green" and answer.familiarity is not None
