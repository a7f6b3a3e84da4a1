"""The export for ONNX Runtime. Tracing takes seconds, so the tests share few exports."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from hf_nullspace import ContinualClassifier, OnnxClassifier, UsageError
from hf_nullspace.classifier.onnx import SETTINGS, export, int8
from tests.support import ROOT, photo_folder, python, scores, start

WITHOUT_TORCH = """
import sys
from hf_nullspace.cli import main
assert main(["predict", *sys.argv[1:]]) == main(["evaluate", *sys.argv[1:], "--report", "page.html"]) == 0
assert not {"torch", "transformers", "peft", "accelerate"} & set(sys.modules)
"""


@pytest.fixture(scope="module")
def served(checkpoints, tmp_path_factory):
    """A folder with photos, a model whose head has every part, and its float32 export."""
    root = tmp_path_factory.mktemp("onnx")
    classifier = start(checkpoints["siglip"], "nullspace_lora", bf16=False)
    classifier.learn(photo_folder(root / "first", {"red": "red", "blue": "blue", "sky": "white"}, 6))
    classifier.learn(photo_folder(root / "second", {"green": "green"}, 6))
    classifier.merge_classes("sky", "blue")
    classifier.add_class("yellow")
    classifier.save_pretrained(root / "model")
    photo_folder(root / "test", {"red": "red", "blue": "white", "green": "green", "night": "black"}, 3)
    check = classifier.export(root / "export", format="onnx", check_images=root / "test")
    assert (check.num_images, check.changed, check.generated) == (12, 0, False)
    return root


def test_the_commands_give_what_the_model_gives(served, command):
    (ours, result), (theirs, wanted) = (
        [json.loads(command(name, served / model, served / "test", "--json").out) for name in ("predict", "evaluate")]
        for model in ("export", "model")
    )
    assert {row["unknown"] for row in theirs} == {True, False}
    for row, other in zip(ours, theirs, strict=True):
        assert row.pop("predictions") == [pytest.approx(best, abs=1e-3) for best in other.pop("predictions")]
        assert row == pytest.approx(other, abs=1e-3)
    assert result == wanted | {"data": result["data"]} and result["data"][0] == wanted["data"][0]


def test_they_import_no_torch(served, tmp_path):
    output = python("-c", WITHOUT_TORCH, served / "export", served / "test", cwd=tmp_path).stdout
    assert output.count("familiarity") >= 12 and (tmp_path / "page.html").exists()


def test_no_path_leaves(served):
    places = [str(place).encode() for place in (served.parent, ROOT, sys.prefix, '.py"')]
    assert not any(place in path.read_bytes() for path in (served / "export").iterdir() for place in places)


def test_int8_from_the_command_is_close_and_the_same_in_any_batch(command, clip):
    command("learn", "model", "one", "--model_name_or_path", clip, "--method", "dmnsp")
    assert "8 generated patterns" in command("export", "model", "small", "--format", "onnx", "--int8").out
    classifier, small = ContinualClassifier.from_pretrained("model", bf16=False), OnnxClassifier("small", threads=2)
    images = sorted(Path("two").rglob("*.jpg"))
    assert 0 < (scores(small, images) - scores(classifier, images)).abs().max() < 0.02
    assert small.predict(images[0])[0].familiarity is None
    assert sum(node.op_type == "MatMulIntegerToFloat" for node in ir.load("small/model.onnx").graph) == 3 * 8
    pixels = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    np.testing.assert_allclose(small.run(pixels)["features"][:1], small.run(pixels[:1])["features"], atol=1e-3)


def test_an_export_that_is_too_far_off_is_not_written(served, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "traced", lambda module: ir.load(served / "export/model.onnx"))
    monkeypatch.setattr(int8, "_LARGEST_WEIGHT", 0.6)
    classifier = ContinualClassifier.from_pretrained(served / "model")
    with pytest.raises(UsageError, match=r"too far from the model.*without int8"):
        classifier.export(tmp_path / "a", format="onnx", int8=True)
    # The same features, under a head that answers otherwise.
    classifier.state.head["bias"][0] += 1e7
    with pytest.raises(UsageError, match=r"cosine of 1\.0000.*differs for"):
        classifier.export(tmp_path / "a", format="onnx", check_images=served / "test")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("width", [64, 48, 33])
def test_an_8_bit_product_copes_with_large_channels_and_tokens(width):
    rng = np.random.default_rng(0)
    weight, tokens = rng.normal(size=(width, 40)).astype("f"), rng.normal(size=(1, 9, width)).astype("f")
    if width % 16 == 0:  # an odd width has no blocks to mix
        tokens[..., 3], weight[3] = 40, weight[3] / 40
    tokens[0, 1], tokens[0, 2] = 1000 * tokens[0, 1], 0
    x, w = ir.val("x", ir.DataType.FLOAT, tokens.shape), ir.val("w", shape=weight.shape, const_value=ir.tensor(weight))
    product = ir.node("MatMul", [x, w], outputs=[ir.val("y", ir.DataType.FLOAT)])
    graph = ir.Graph([x], product.outputs, nodes=[product], initializers=[w], opset_imports={"": 20}, name="g")
    assert int8.quantize(graph) == 1
    session = onnxruntime.InferenceSession(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())
    errors = np.linalg.norm(session.run(None, {"x": tokens})[0] - tokens @ weight, axis=2)
    assert (errors <= 0.15 * np.linalg.norm(tokens @ weight, axis=2)).all()
    # AVX2 adds two products of an activation and a weight in 16 bits.
    (levels,) = (v.const_value.numpy() for v in graph.initializers.values() if v.const_value.dtype == ir.DataType.INT8)
    assert 2 * 255 * np.abs(levels.astype(int)).max() < 2**15


def test_refusals(served, command, monkeypatch):
    model, folder, photo = served / "model", shutil.copytree(served / "export", Path("export")), "one/cat/0.jpg"
    Path("broken.jpg").write_text("no image")
    for message, *words in [
        ("are for the format onnx", "export", model, "new", "--int8"),
        ("is not empty", "export", model, "one", "--format", "onnx"),
        ("broken.jpg", "export", model, "new", "--format", "onnx", "--check_images", "one", "broken.jpg"),
        ("only predict and evaluate", "learn", folder, "one"),
        ("--bf16 is for a model", "predict", folder, photo, "--bf16", "true"),
        ("task-incremental", "predict", folder, photo, "--task", 0),
        ("broken.jpg", "predict", folder, photo, "broken.jpg"),
    ]:
        assert message in command(*words, status=2).err
    settings = json.loads((folder / SETTINGS).read_text())
    for message, change in {"does not fit": {"classes": ["a"]}, "newer": {"format_version": 2}}.items():
        (folder / SETTINGS).write_text(json.dumps(settings | change))
        assert message in command("predict", folder, photo, status=2).err
    (folder / SETTINGS).write_text(json.dumps(settings))
    (folder / "model.onnx.data").write_bytes(b"cut off")
    assert "Cannot load" in command("predict", folder, photo, status=2).err
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for words in (["predict", folder, photo], ["export", model, "new", "--format", "onnx"]):
        assert "hf-nullspace[onnx]" in command(*words, status=2).err
    assert not Path("new").exists()
