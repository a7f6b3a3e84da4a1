"""What every method in the catalog must do, on each kind of backbone. Adding a method there enrols it here."""

import json
from dataclasses import asdict
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from hf_nullspace import ContinualClassifier
from hf_nullspace.registry import METHODS
from hf_nullspace.rules import create_rule
from tests.contract.worker import CASES, EXACT, EXACT_CASES, PROCESS_CASES, narrow_alexnet
from tests.support import assert_identical, launch_two, python, start, state_of, task_of

every_method = pytest.mark.parametrize("method", METHODS)
every_case = pytest.mark.parametrize(("method", "family"), CASES)
in_processes = pytest.mark.parametrize(("method", "family"), PROCESS_CASES)


def head_of(classifier):
    return torch.cat([tensor.flatten() for tensor in (classifier.state.head | classifier.state.shared).values()])


@pytest.fixture(scope="module", autouse=True)
def narrow():
    with narrow_alexnet():
        yield


@pytest.fixture(scope="module")
def unbroken(checkpoints, tasks):
    @cache
    def learn(method, family, **settings):
        classifier = start(checkpoints[family], method, **settings)
        for task in tasks:
            classifier.learn(task, assess=False)
            vars(classifier).setdefault("first_head", head_of(classifier))
        return classifier

    return learn


@pytest.fixture(scope="module")
def one_process_per_task(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    for task in range(3):
        python("-m", "tests.contract.worker", "one_task", folder, json.dumps(checkpoints), task)
    return folder


@pytest.fixture(scope="module")
def two_ranks(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch_two("-m", "tests.contract.worker", "all_tasks", folder, json.dumps(checkpoints))
    return folder


@every_method
def test_its_settings_survive_json(method):
    config = create_rule(method).config
    assert create_rule(method, json.loads(json.dumps(asdict(config)))).config == config


@in_processes
def test_a_save_and_a_new_process_between_tasks_change_nothing(method, family, unbroken, one_process_per_task, tasks):
    expected = unbroken(method, family)
    resumed = ContinualClassifier.from_pretrained(one_process_per_task / f"{method}-{family}")
    assert resumed.manifest == expected.manifest
    assert_identical(state_of(resumed), state_of(expected))
    images, task = tasks[1]["test"]["image"], task_of(expected, 1)
    assert resumed.predict(images, task=task) == expected.predict(images, task=task)


@pytest.mark.parametrize(("method", "family"), [case for case in CASES if case[1] in ("clip", "alexnet")])
def test_another_seed_gives_another_result(method, family, unbroken, checkpoints, tasks):
    other = start(checkpoints[family], method, seed=1)
    other.learn(tasks[0], assess=False)
    assert torch.equal(unbroken(method, family).first_head, head_of(other)) != (method != "zero_shot")


@in_processes
def test_two_processes_end_with_identical_weights(method, family, two_ranks):
    first, second = (load_file(two_ranks / f"{method}-{family}-default-{rank}") for rank in (0, 1))
    assert first["world_size"] == 2
    assert_identical(first, second)


@pytest.mark.parametrize(("method", "family"), EXACT_CASES)
def test_two_processes_match_one_with_the_same_global_batch(method, family, two_ranks, unbroken):
    shared = load_file(two_ranks / f"{method}-{family}-exact-0")
    alone = unbroken(method, family, **EXACT).backbone.weights()
    torch.testing.assert_close({name: shared[name] for name in alone}, alone, atol=1e-3, rtol=0)


def test_protect_keeps_two_processes_identical_and_projected(two_ranks):
    first, second = (load_file(two_ranks / f"protect-{rank}") for rank in (0, 1))
    assert first["world_size"] == 2
    assert_identical(first, second)
    assert (first["change"] @ first["basis"]).norm() < 1e-5 * first["change"].norm()


@every_case
def test_its_memory_is_finite_and_its_bases_orthonormal(method, family, unbroken):
    """In bf16, where the CPU has it."""
    for key, tensor in unbroken(method, family).state.memory().items():
        assert tensor.isfinite().all(), key
        if key.endswith("basis") or (method.endswith("dmnsp") and tensor.dim() == 2):
            torch.testing.assert_close(tensor.mT @ tensor, torch.eye(tensor.shape[1]).to(tensor), atol=1e-5, rtol=0)


@every_case
def test_a_prediction_does_not_depend_on_its_batch(method, family, unbroken, tasks):
    classifier, images = unbroken(method, family), [image for task in tasks for image in task["test"]["image"][:2]]
    images[1] = images[1].resize((50, 70))
    task = task_of(classifier, 1)
    together = classifier.predict(images, top_k=1, task=task)
    alone = [classifier.predict([image], top_k=1, task=task)[0] for image in images]
    backwards = classifier.predict(images[::-1], top_k=1, task=task)[::-1]
    for other in (alone, backwards):
        assert [row[0] for row in other] == [pytest.approx(row[0], abs=0.01) for row in together]
