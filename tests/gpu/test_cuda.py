"""What only a GPU runs. `make test-gpu` starts these; with HF_NULLSPACE_TEST_GPU=cpu they are rehearsed on the CPU."""

import os

import pytest
import torch
from torch.testing import assert_close

from hf_nullspace import ContinualClassifier, NullSpaceTrainer
from hf_nullspace.backbones.conv.layers import Dropout
from hf_nullspace.registry import CONV, METHODS, PRETRAINED
from hf_nullspace.runtime import graphs
from tests.contract.worker import narrow_alexnet
from tests.support import scores, start, state_of, task_of

ON_GPU = torch.cuda.is_available()
pytestmark = pytest.mark.skipif(not ON_GPU and os.environ.get("HF_NULLSPACE_TEST_GPU") != "cpu", reason="needs a GPU")
needs_cuda = pytest.mark.skipif(not ON_GPU, reason="has no form on the CPU")
CASES = [
    (name, family)
    for name, method in METHODS.items()
    for kind, family in {PRETRAINED: "siglip", CONV: "alexnet"}.items()
    if kind in method.backbones
]


@pytest.fixture(scope="module", autouse=True)
def narrow():
    with narrow_alexnet():
        yield


def two_tasks(base, method, tasks, **settings):
    classifier = start(base, method, **settings)
    for task in tasks[:2]:
        classifier.learn(task, assess=False)
    return classifier


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=needs_cuda)])
@pytest.mark.parametrize(("method", "family"), CASES)
def test_every_method_learns_and_its_model_opens_in_float32(method, family, precision, checkpoints, tasks, tmp_path):
    if ON_GPU and precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    # Under fp16 the first steps are skipped, until the loss scale has fallen far enough.
    classifier = two_tasks(checkpoints[family], method, tasks, num_train_epochs=10, **{precision: True})
    assert classifier.backbone.device.type == ("cuda" if ON_GPU else "cpu")
    assert all(tensor.is_cpu and tensor.isfinite().all() for tensor in state_of(classifier).values())
    images, labels, task = tasks[1]["test"]["image"][:], tasks[1]["test"]["label"][:], task_of(classifier, 1)
    ours = scores(classifier, images, task)
    assert method == "zero_shot" or (ours[:, 2:].argmax(1) + 2).tolist() == labels
    classifier.save_pretrained(tmp_path)
    assert_close(
        scores(ContinualClassifier.from_pretrained(tmp_path, bf16=False), images, task), ours, atol=0.1, rtol=0
    )


@pytest.mark.parametrize("method", ["dmnsp", "nullspace_lora"])
def test_compiled_layers_learn_the_same(method, checkpoints, tasks):
    exact = {"bf16": False, "adapter_dropout": 0, "min_crop_area": 1, "optim": "sgd", "learning_rate": 0.1}
    plain, compiled = (
        two_tasks(checkpoints["siglip"], method, tasks, torch_compile=on, **exact) for on in (False, True)
    )
    images = tasks[1]["test"]["image"][:]
    assert compiled.backbone.is_compiled and not plain.backbone.is_compiled
    assert_close(scores(compiled, images), scores(plain, images), atol=0.02, rtol=0)


@needs_cuda
@pytest.mark.parametrize("method", ["finetune", "gpcns", "trgp+gpcns"])
def test_the_captured_conv_step_gives_the_plain_ones_weights(method, tasks, monkeypatch):
    monkeypatch.setattr(Dropout, "forward", lambda self, inputs: inputs)  # a graph draws other random numbers
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    recorded, capture = [], graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda function: recorded.append(function) or capture(function))
    settings = {"bf16": False, "per_device_train_batch_size": 5, "num_train_epochs": 4}
    captured = two_tasks("alexnet", method, tasks, **settings)
    assert recorded
    monkeypatch.setattr(NullSpaceTrainer, "can_capture", lambda self: False)
    plain = two_tasks("alexnet", method, tasks, **settings)
    assert_close(captured.state.weights, plain.state.weights, atol=1e-3, rtol=1e-2)
