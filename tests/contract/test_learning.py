"""Every method in the catalog learns, on each kind of backbone. AlexNet has its real width here."""

import re

import pytest
import torch

from hf_nullspace.registry import METHODS
from tests.contract.worker import CASES
from tests.support import ON_PRETRAINED, assert_identical, start, task_of

FREE_NORMS = {"finetune", "multitask", "agem", "er_res", "adam_nscl"}
UNPROTECTED = {"finetune", "multitask", "moe4adapters", "zero_shot"}
ANY_HEAD = [
    name
    for name in ON_PRETRAINED
    if METHODS[name].adapter != "none" and METHODS[name].head != "ranpac" and not METHODS[name].differs_by_task
]


def is_frozen(name, parameter):
    """A folded LoRA changes the weights under it, from originals that it keeps."""
    return not parameter.requires_grad and not re.search(
        r"lora_|_proj\.base_layer|fc\d\.base_layer|dense\.base_layer", name
    )


def share_right(classifier, tasks, index):
    """Among the task's own classes."""
    test = tasks[index]["test"]
    truth = test.features["label"].int2str(test["label"][:])
    predictions = classifier.predict(test["image"], task=task_of(classifier, index))
    best = [next(p["label"] for p in row if p["label"] in truth) for row in predictions]
    return sum(map(str.__eq__, best, truth, strict=True)) / len(truth)


@pytest.mark.parametrize("method", ANY_HEAD)
def test_under_the_guard_a_rate_far_too_high_loses_no_earlier_task(method, clip, tasks):
    classifier = start(clip, method, {"guard": True, "min_gain": 0}, head="gaussian")
    classifier.learn(tasks[0])
    assert classifier.learn(tasks[1], learning_rate=1).steps
    assert [classifier.evaluate(task["test"])["accuracy"] for task in tasks[:2]] == [100, 100]


@pytest.mark.parametrize(("method", "family"), CASES)
def test_it_learns_and_retains_and_frozen_weights_stay_frozen(method, family, checkpoints, tasks):
    classifier = start(checkpoints[family], method, num_train_epochs=4 if family == "alexnet" else 10)
    backbone = {name: p.clone() for name, p in classifier.backbone.named_parameters() if is_frozen(name, p)}
    for index, task in enumerate(tasks[:2]):
        before = classifier.state
        classifier.learn(task, assess=False)
        if METHODS[method].adapter == "none":
            assert_identical(classifier.state.weights, before.weights)
        if method == "zero_shot":
            continue
        assert share_right(classifier, tasks, index) == 1
    if method not in UNPROTECTED:
        assert share_right(classifier, tasks, 0) == 1
    assert_identical({name: classifier.backbone.get_parameter(name) for name in backbone}, backbone)

    if family == "alexnet":
        after = classifier.state
        norms = [key for key in after.weights if re.search(r"norm\d\.(weight|bias)", key)]
        assert all(torch.equal(before.weights[key], after.weights[key]) for key in norms) == (method not in FREE_NORMS)
        assert torch.equal(before.head["weight"], after.head["weight"][:2]) != METHODS[method].stores_images
    assert bool(classifier.info()["stored_images"]) == METHODS[method].stores_images
