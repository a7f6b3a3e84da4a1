"""Renaming, removing and undoing, under every method."""

import pytest
from torch.testing import assert_close

from hf_nullspace import ContinualClassifier, UsageError, undo_last_change
from tests.support import ON_PRETRAINED, assert_identical, scores, start, state_of


@pytest.fixture(params=ON_PRETRAINED)
def classifier(request, clip, tasks):
    classifier = start(clip, request.param)
    classifier.learn(tasks[0]), classifier.learn(tasks[1])
    return classifier


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_renaming_changes_only_the_label(classifier, tasks):
    before = scores(classifier, tasks[0]["test"]["image"])
    classifier.rename_class(" GREEN", "=1+1")
    assert classifier.tasks == [["red", "=1+1"], ["blue", "yellow"]]
    assert_identical(scores(classifier, tasks[0]["test"]["image"]), before)
    with pytest.raises(UsageError, match="has a class of that name"):
        classifier.rename_class("blue", "Red")
    with pytest.raises(UsageError, match="Did you mean 'yellow'"):
        classifier.rename_class("yelow", "gold")


def test_a_removed_class_is_gone_and_can_be_learned_again(classifier, tasks):
    images = tasks[1]["test"]["image"]
    rest = scores(classifier, images)[:, [0, 2, 3]].double()
    classifier.remove_class("green")
    assert classifier.tasks == [["red"], ["blue", "yellow"]]
    if classifier.manifest.method != "proof":  # whose classes attend to one another
        assert_close(scores(classifier, images).double(), rest / rest.sum(1, keepdim=True), atol=1e-4, rtol=0)

    if not classifier.manifest.head.extends_classes:
        with pytest.raises(UsageError, match=r"\['red'\] already"):
            classifier.learn(tasks[0]["test"])
    classifier.learn(tasks[0]["train"].filter(bool, input_columns="label"))
    assert classifier.classes == ["red", "blue", "yellow", "green"]


def test_undo_in_memory(classifier, tasks):
    manifest, tensors = classifier.manifest, state_of(classifier)
    for change in (lambda: classifier.learn(tasks[2]), lambda: classifier.remove_class("red")):
        change()
        classifier.undo()
        assert classifier.manifest == manifest
        assert_identical(state_of(classifier), tensors)
    with pytest.raises(UsageError, match="no change to undo"):
        classifier.undo()


def test_undo_on_disk(classifier, tasks, tmp_path):
    classifier.save_pretrained(tmp_path)
    before = files(tmp_path)
    classifier.learn(tasks[2])
    classifier.save_pretrained(tmp_path)
    classifier.save_pretrained(tmp_path)

    undo_last_change(tmp_path)
    assert files(tmp_path) == before and len(ContinualClassifier.from_pretrained(tmp_path).classes) == 4
    with pytest.raises(UsageError, match="no earlier state"):
        undo_last_change(tmp_path)
