"""Every method in the catalog learns, on each kind of backbone. AlexNet has its real width here."""

import re

import pytest
import torch

from hf_nullspace.catalog import METHODS
from tests.contract.worker import CASES
from tests.support import assert_identical, start, task_of

FREE_NORMS = {"finetune", "multitask", "agem", "er_res", "adam_nscl"}


@pytest.mark.parametrize(("method", "family"), CASES)
def test_it_learns_and_frozen_weights_stay_frozen(method, family, checkpoints, tasks):
    classifier = start(checkpoints[family], method, num_train_epochs=4 if family == "alexnet" else 10)
    backbone = {name: p.clone() for name, p in classifier.encoder.named_parameters() if not p.requires_grad}
    for index, task in enumerate(tasks[:2]):
        before = classifier.state
        classifier.learn(task, assess=False)
        if METHODS[method].on_features or not METHODS[method].trains:
            assert_identical(classifier.state.weights, before.weights)
        if not METHODS[method].trains:
            continue
        truth = task["test"].features["label"].int2str(task["test"]["label"][:])
        predictions = classifier.predict(task["test"]["image"], task=task_of(classifier, index))
        assert [next(p["label"] for p in row if p["label"] in truth) for row in predictions] == truth
    assert_identical({name: classifier.encoder.get_parameter(name) for name in backbone}, backbone)

    if family == "alexnet":
        after = classifier.state
        norms = [key for key in after.weights if re.search(r"norm\d\.(weight|bias)", key)]
        assert all(torch.equal(before.weights[key], after.weights[key]) for key in norms) == (method not in FREE_NORMS)
        assert torch.equal(before.head["weight"], after.head["weight"][:2]) != METHODS[method].stores_images
    assert bool(classifier.info()["stored_images"]) == METHODS[method].stores_images
