import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModel, PeftModel, get_peft_model_state_dict
from transformers import AutoModel

from hf_nullspace import ContinualClassifier, UsageError
from hf_nullspace.classifier.learned_images import LearnedImages
from hf_nullspace.classifier.state import Result
from hf_nullspace.classifier.storage import LOCAL_FILES, open_model, write_model
from tests.support import assert_identical, save_tiny_checkpoint, start, state_of

FILES = [
    "adapter_config.json",
    "adapter_model.safetensors",
    "head.safetensors",
    "memory.safetensors",
    "nullspace_config.json",
]


@pytest.fixture(scope="module")
def learned(clip, tasks):
    classifier = start(clip, hub_token="hf_secret")
    classifier.learn(tasks[0])
    return classifier


@pytest.fixture
def saved(learned, tmp_path):
    learned.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_a_moved_model_predicts_the_same_without_its_text_tower(learned, saved, tasks, tmp_path):
    assert sorted(path.name for path in saved.iterdir()) == sorted(["README.md", "config.json", *LOCAL_FILES, *FILES])
    loaded = ContinualClassifier.from_pretrained(saved.rename(tmp_path / "moved"))
    del loaded.backbone.base.text_model
    images = tasks[0]["test"]["image"]
    assert loaded.predict(images) == learned.predict(images)


def test_predicting_needs_no_memory(learned, saved, tasks):
    (saved / "memory.safetensors").unlink()
    images = tasks[0]["test"]["image"]
    assert ContinualClassifier.from_pretrained(saved).predict(images) == learned.predict(images)


def test_stock_peft_loads_the_adapter(learned, saved, clip):
    for model in (
        PeftModel.from_pretrained(AutoModel.from_pretrained(clip), saved),
        AutoPeftModel.from_pretrained(saved),
    ):
        assert_identical(get_peft_model_state_dict(model), learned.backbone.weights())


def test_a_model_with_no_classes_saves_and_loads(clip, tmp_path):
    classifier = start(clip)
    classifier.save_pretrained(tmp_path)
    assert_identical(state_of(ContinualClassifier.from_pretrained(tmp_path)), state_of(classifier))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("fault", ["missing", "cut"])
def test_a_missing_or_cut_file_is_named(name, fault, saved, tasks):
    content = (saved / name).read_bytes()
    (saved / name).unlink()
    if fault == "cut":
        (saved / name).write_bytes(content[:-20])
    with pytest.raises(UsageError, match=name):
        ContinualClassifier.from_pretrained(saved).learn(tasks[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade the package"),
        ({"classes": 3}, "damaged: classes"),
        ({"classes": ["a"]}, "1 classes"),
    ],
)
def test_a_newer_or_edited_manifest_is_refused(change, message, saved):
    path = saved / "nullspace_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UsageError, match=message):
        ContinualClassifier.from_pretrained(saved)


def test_the_base_model_may_move_but_not_change(learned, saved, clip, tmp_path):
    moved = ContinualClassifier.from_pretrained(saved, base_model=shutil.copytree(clip, tmp_path / "base"))
    assert_identical(state_of(moved), state_of(learned))
    other = save_tiny_checkpoint("clip", tmp_path / "other", seed=1)
    nudged = AutoModel.from_pretrained(clip)
    nudged.text_model.encoder.layers[1].mlp.fc1.weight.data[32, 16] += 1e-4
    nudged.save_pretrained(tmp_path / "base")
    for base in (other, tmp_path / "base"):
        with pytest.raises(UsageError, match=f"trained on weights .*now at {base} differ"):
            ContinualClassifier.from_pretrained(saved, base_model=base)


def test_the_users_own_files_are_safe(learned, saved, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(UsageError, match="neither empty nor a saved model"):
        learned.save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"

    (saved / "notes.txt").write_text("mine")
    learned.save_pretrained(saved)
    assert (saved / "notes.txt").read_text() == "mine"


def test_no_token_is_saved_and_the_card_has_no_local_path(saved, clip):
    assert not any(b"hf_secret" in path.read_bytes() for path in saved.iterdir())
    card = ModelCard.load(saved / "README.md")
    assert card.data.library_name == "peft"
    assert 'task 0: ["red", "green"]' in card.text and clip not in card.content


def test_a_model_asked_for_float32_stays_in_float32(clip, tmp_path):
    start(clip, bf16=False).save_pretrained(tmp_path)
    assert ContinualClassifier.from_pretrained(tmp_path).backbone.dtype == torch.float32
    assert ContinualClassifier.from_pretrained(tmp_path, bf16=True).backbone.dtype == torch.bfloat16


@pytest.mark.parametrize("seed", range(20))
def test_any_state_reads_back_as_it_was_written(seed, learned, tmp_path):
    draw, state = random.Random(seed), replace(learned.state, learned_images=LearnedImages.empty)
    signs = "aZ09 _/\\\"'`${}<>|\n\t\0é猫🐦\u2028"
    classes = [f"{index}" + "".join(draw.choices(signs, k=draw.randint(0, 12))) for index in range(draw.randint(1, 9))]
    tasks = [classes, *(draw.sample(classes, draw.randint(0, len(classes))) for _ in range(draw.randint(0, 3)))]
    results = [Result(draw.choice(classes), draw.uniform(0, 100), draw.randint(1, 10**6))]
    manifest = replace(state.manifest, classes=classes, prompts=classes[::-1], tasks=tasks, results=results)
    torch.manual_seed(seed)
    head = {"weight": torch.randn(len(classes), 24), "bias": torch.randn(len(classes)) * 10.0 ** draw.randint(-40, 30)}
    kinds = [torch.float64, torch.float32, torch.uint8, torch.int64]
    memory = {name: (9 * torch.rand(draw.randint(0, 3), 2)).to(draw.choice(kinds)) for name in classes}
    memory["num_tasks"] = torch.tensor(len(tasks))
    write_model(
        tmp_path, replace(state, manifest=manifest, head=head, shared={"a/b": head["bias"] / 2}, memory=lambda: memory)
    )

    read = open_model(tmp_path)
    assert read.manifest == manifest and ModelCard.load(tmp_path / "README.md").data.eval_results
    assert_identical(
        [read.weights, read.head, read.shared, read.memory()], [state.weights, head, {"a/b": head["bias"] / 2}, memory]
    )
