import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from hf_nullspace.backbones.checkpoint import Checkpoint
from tests.support import assert_identical

CLEAN = "method: gpcns\nnum_tasks: 2\nlearning_rate: 0.01\nnum_train_epochs: 1\nmethod_args: {epsilon: 0.9}\n"
TYPED = (
    "\ufeff# Ünïcode, in a comment\r\n---\r\nmethod: 'gpcns'   \r\n\r\n"
    'num_tasks: "2"\r\nlearning_rate: 1e-2  # fast\r\n'
    "num_train_epochs: '1.0'\r\nmethod_args:\r\n    epsilon: \"9E-1\"\r\n"
)


@pytest.fixture
def train(command, clip, colours_on_disk):
    def run(name, text, encoding="utf-8", status=0):
        Path(f"{name}.yaml").write_bytes(text.encode(encoding))
        output = command(
            "train", f"{name}.yaml", "--model_name_or_path", clip, "--dataset_name", colours_on_disk, status=status
        )
        if status:
            return output.err
        results = json.loads(Path(f"runs/{name}/results.json").read_text())
        return results, load_file(f"runs/{name}/model/adapter_model.safetensors")

    return run


def test_a_recipe_saved_on_windows_gives_the_clean_ones_run(train):
    clean, weights = train("clean", CLEAN)
    for name, encoding in {"notepad": "utf-8", "powershell": "utf-16-le"}.items():
        typed, own = train(name, TYPED, encoding)
        assert typed["config"] | {"output_dir": None} == clean["config"] | {"output_dir": None}
        assert_identical(own, weights)


def test_the_optimiser_the_rate_and_the_epochs_take_effect_and_are_recorded(train):
    fixed = "method: finetune\nnum_tasks: 1\nbf16: false\noptim: sgd\nwarmup_steps: 0\nlr_scheduler_type: constant\n"
    fixed += "per_device_train_batch_size: 48\n"

    def change(name, text):
        results, weights = train(name, text)
        return results, max(tensor.abs().max() for key, tensor in weights.items() if key.endswith("up.weight"))

    _, slow = change("slow", fixed + "learning_rate: 1e-3\nnum_train_epochs: 1")
    _, fast = change("fast", fixed + "learning_rate: 3e-3\nnum_train_epochs: 1")
    assert fast == pytest.approx(3 * slow)  # one step of SGD is the rate times the gradient
    results, adam = change("adam", fixed.replace("sgd", "adamw_torch") + "learning_rate: 1e-5\nnum_train_epochs: 2")
    assert adam == pytest.approx(2e-5, rel=0.01)  # and each of Adam's first steps is the rate
    config = results["config"]
    assert (config["optim"], config["learning_rate"], results["history"][0]["steps"]) == ("adamw_torch", 1e-5, 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("learning_rat: 1", "Did you mean 'learning_rate'"),
        ("num_tasks: 3", "'num_tasks' is repeated"),
        ("weight_decay: 0,01", "weight_decay='0,01' is not valid"),
        ("optim: adamm", "adamm is not a valid"),
    ],
)
def test_a_mistake_fails_before_any_download(line, message, train, monkeypatch):
    monkeypatch.setattr(Checkpoint, "find", lambda *_: pytest.fail("it looked for the model"))
    assert message in train("wrong", CLEAN + line, status=2)
