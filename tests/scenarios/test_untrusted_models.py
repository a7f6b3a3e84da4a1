"""A model folder from a stranger, who can also set its digests right."""

import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_nullspace import ContinualClassifier, UsageError, undo_last_change
from tests.support import everything_in, start

MANIFEST, ADAPTER = "nullspace_config.json", "adapter_config.json"


@pytest.fixture(scope="module")
def original(clip, tasks, tmp_path_factory):
    classifier, folder = start(clip), tmp_path_factory.mktemp("original")
    classifier.learn(tasks[0])
    classifier.save_pretrained(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def edit(path, key, value):
    content = part = json.loads(path.read_text())
    *parents, last = key.split("/")
    for parent in parents:
        part = part[parent]
    part[last] = value
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        (ADAPTER, "bottleneck", 10**9, "the limit is 8,192"),
        (ADAPTER, "experts", 1000, "sizes are not those of the adapter"),
        (ADAPTER, "scale", float("nan"), "adapter_config.json is damaged"),
        (MANIFEST, "preprocessing/size", [10**6, 10**6], "the limit is 1024"),
        (MANIFEST, "preprocessing/size", [16, 16], "takes no images of"),
        (MANIFEST, "preprocessing/std", [0, 0, 0], "cannot be normalised"),
        (MANIFEST, "base_model/name_or_path", "../elsewhere", "neither a commit"),
        (MANIFEST, "base_model/subfolder", "../../elsewhere", "neither a commit"),
        (MANIFEST, "base_model/revision", "../../elsewhere", "neither a commit"),
        (MANIFEST, "base_model/model_type", "bert", "is not a bert model"),
        (MANIFEST, "base_model/model_type", "os", "unknown kind"),
        (MANIFEST, "base_fingerprint", "", "differ"),
        (MANIFEST, "method", "os:system", "not installed"),
        (MANIFEST, "method", "agem", "does not run on"),
        (MANIFEST, "tasks", [["red"]], "tasks do not have its classes"),
        (MANIFEST, "classes", ["red", "RED"], "one name"),
    ],
)
def test_a_setting_that_cannot_be_right_is_refused(name, key, value, message, folder):
    edit(folder / name, key, value)
    with pytest.raises(UsageError, match=message):
        ContinualClassifier.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("adapter_model", lambda tensors: tensors.popitem(), "do not fit its config: base_model.model.vision_model"),
        ("head", lambda tensors: tensors.pop("bias"), "a `weight` and a `bias` for 2 classes"),
        ("head", lambda tensors: tensors.update(weight=torch.zeros(2, 5)), "head does not fit its network"),
        ("head", lambda tensors: tensors.update({"x.task_scaling.scales.0_0": torch.eye(2)}), "not fit its basis"),
        ("memory", lambda tensors: tensors.update(x=torch.zeros(10**9, 0)), "x has a size and no content"),
        ("head", lambda tensors: tensors["bias"].fill_(torch.nan), "bias is not finite"),
        ("head", lambda tensors: tensors.update({"x.task_scaling.basis": torch.zeros(1)}), "do not fit its config"),
        ("memory", lambda tensors: tensors["num_tasks"].fill_(10**12), "num_tasks does not fit"),
    ],
)
def test_tensors_that_cannot_be_right_are_refused(name, change, message, folder):
    path = folder / f"{name}.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)
    edit(folder / MANIFEST, f"sha256/{path.name}", hashlib.sha256(path.read_bytes()).hexdigest())
    with pytest.raises(UsageError, match=message):
        ContinualClassifier.from_pretrained(folder)


@pytest.fixture
def base(folder, clip):
    edit(folder / MANIFEST, "base_model/name_or_path", "base_model")
    return shutil.copytree(clip, folder / "base_model")


def test_a_bundled_base_runs_no_code(folder, base, tmp_path):
    (base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(base / "config.json", "auto_map", {"AutoModel": "own.Model", "AutoConfig": "own.Config"})
    edit(base / "config.json", "attn_implementation", "someone/kernel")
    assert ContinualClassifier.from_pretrained(folder).classes == ["red", "green"]
    assert not (tmp_path / "ran").exists()


def test_a_bundled_base_is_not_unpickled(folder, base):
    torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    with pytest.raises(UsageError, match=r"model\.safetensors"):
        ContinualClassifier.from_pretrained(folder)


@pytest.mark.parametrize(("key", "message"), [("intermediate_size", "asks for"), ("num_hidden_layers", "256 layers")])
def test_a_base_config_larger_than_its_weights_is_refused_before_it_is_built(key, message, folder, base):
    edit(base / "config.json", f"vision_config/{key}", 10**9)
    with pytest.raises(UsageError, match=message):
        ContinualClassifier.from_pretrained(folder)


@pytest.mark.parametrize("link", ["undo", ".nullspace-staging", ".nullspace-committed"])
def test_no_link_leads_a_write_out_of_the_folder(link, folder, original, tmp_path):
    outside = shutil.copytree(original, tmp_path / "outside")
    (outside / "README.md").write_text("mine")
    before = everything_in(outside)
    (folder / link).symlink_to(outside)
    classifier = ContinualClassifier.from_pretrained(folder)
    classifier.rename_class("red", "pink")
    with pytest.raises(UsageError, match="is a link"):
        classifier.save_pretrained(folder)
    with pytest.raises(UsageError):
        undo_last_change(folder)
    assert everything_in(outside) == before


def test_a_linked_card_brings_no_file_into_the_folder(folder, tmp_path):
    (tmp_path / "secret").write_text("secret")
    (folder / "README.md").unlink()
    (folder / "README.md").symlink_to(tmp_path / "secret")
    classifier = ContinualClassifier.from_pretrained(folder)
    classifier.rename_class("red", "pink")
    classifier.save_pretrained(folder)
    assert b"secret" not in everything_in(folder).values() and (tmp_path / "secret").read_text() == "secret"
