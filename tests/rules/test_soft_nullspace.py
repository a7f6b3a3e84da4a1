from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoModel

from hf_nullspace import ContinualClassifier, UsageError, protect, split_tasks
from hf_nullspace.backbones.pretrained import PretrainedBackbone
from hf_nullspace.heads.guard import improves_on
from hf_nullspace.rules.soft_nullspace import soft_projector
from tests.support import assert_identical, colours, start, state_of


@pytest.fixture(scope="module")
def large_tasks():
    return split_tasks(colours(train=40, test=10), 3)


def diagonal(*values):
    return torch.diag(torch.tensor(values, dtype=torch.float64))


def test_projector_worked_numbers():
    # The median is 2, so with n = 10 and softness 100 an eigenvalue e keeps 1 / (1 + e / 20).
    assert_close(soft_projector(diagonal(180, 2, 0), 10, 100), diagonal(0.1, 1 / 1.1, 1))
    assert_close(soft_projector(7 * diagonal(180, 2, 0), 10, 100), diagonal(0.1, 1 / 1.1, 1))


def test_a_zero_median_blocks_nothing_fully():
    assert_close(soft_projector(diagonal(3, 0, 0), 1, 100), diagonal(1 / 31, 1, 1))
    assert_close(soft_projector(diagonal(0, 0, 0), 1, 100), diagonal(1, 1, 1))


def test_in_a_plain_loop_the_update_is_multiplied_by_p():
    torch.manual_seed(0)
    model, old, new = nn.Linear(5, 3), torch.randn(50, 5) * torch.tensor([30, 1, 1, 1, 1]), torch.randn(4, 5)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    protect(model, optimizer, "soft_nullspace").end_task([old], lambda x: model(x).sum())
    weight, bias = model.weight.detach().clone(), model.bias.detach().clone()
    model(new).sum().backward()
    optimizer.step()

    C = old.T @ old / 50
    P = torch.linalg.inv(torch.eye(5) + C / (100 * torch.linalg.eigvalsh(C)[2]))
    assert_close(model.weight.detach(), weight - new.sum(0).expand(3, 5) @ P)
    assert torch.equal(model.bias, bias)


def test_few_images_change_only_the_head(clip, tasks):
    classifier, frozen = (ContinualClassifier.from_base(clip, "soft_nullspace", num_train_epochs=n) for n in (2, 0))
    untrained = classifier.state.weights
    for task in tasks:
        assert classifier.learn(task).steps == frozen.learn(task).steps == 0
    assert_identical(state_of(classifier), state_of(frozen))
    assert_identical(classifier.state.weights, untrained)
    assert all("vision_model" in name and name.endswith("weight") for name in untrained)
    assert classifier.evaluate(colours()["test"])["accuracy"] == 100


@pytest.mark.parametrize(
    ("verdicts", "share"), [([True], 1), ([False, True, False, True, True], 0.25), ([False] * 3, 0)]
)
def test_the_guard_scales_the_update_down_until_it_passes(verdicts, share, clip, tasks, monkeypatch):
    def learn(verdicts):
        answers, classifier = iter(verdicts), start(clip, "soft_nullspace", {"guard": True})
        monkeypatch.setattr(
            "hf_nullspace.heads.gaussian.improves_on", lambda candidate, frozen, min_gain: next(answers)
        )
        before = classifier.state.weights
        return classifier.learn(tasks[0]), {name: t - before[name] for name, t in classifier.state.weights.items()}

    (report, change), (_, whole) = learn(verdicts), learn([True])
    assert report.method["update_kept"] == share and f"kept {share:.0%}" in str(report)
    assert all(tensor.any() for tensor in whole.values())
    assert_close(change, {name: share * tensor for name, tensor in whole.items()})


def test_a_rate_far_too_high_keeps_the_old_classes(checkpoint, large_tasks):
    def old_accuracy(guard):
        classifier = start(checkpoint, "soft_nullspace", {"guard": guard})
        classifier.learn(large_tasks[0]), classifier.learn(large_tasks[1])
        classifier.learn(large_tasks[2], learning_rate=10)
        return min(classifier.evaluate(task["test"])["accuracy"] for task in large_tasks[:2])

    assert old_accuracy(guard=True) == 100
    assert old_accuracy(guard=False) < 70


@pytest.mark.parametrize(
    ("new_loss", "old_right", "reshaping", "passes"),
    [(0.1, 99, 0.4, True), (0.2, 100, 0.0, False), (0.1, 97, 0.4, False), (0.1, 100, 0.6, False)],
    ids=["passes", "not useful", "not safe", "not gentle"],
)
def test_each_test_of_the_guard_can_refuse_on_its_own(new_loss, old_right, reshaping, passes):
    z = torch.randn(10, 4, generator=torch.Generator().manual_seed(0))
    candidate = SimpleNamespace(new_loss=new_loss, old_accuracy=old_right, z_ND=(1 - reshaping) * z + 5)
    assert improves_on(candidate, SimpleNamespace(new_loss=0.2, old_accuracy=100, z_ND=z)) == passes


def test_wide_features_are_the_stock_embedding_and_token_mean(checkpoint):
    pixel_values, stock = torch.randn(3, 3, 32, 32), AutoModel.from_pretrained(checkpoint)
    output = stock.get_image_features(pixel_values, output_hidden_states=True)
    expected = [nn.functional.normalize(part) for part in (output.pooler_output, output.hidden_states[2].mean(1))]
    backbone = ContinualClassifier.from_base(checkpoint, bf16=False).backbone
    assert_close(backbone.features(pixel_values), torch.cat(expected, 1))


def test_with_many_images_the_head_reads_the_tokens_where_they_help(clip, monkeypatch):
    features = PretrainedBackbone._embed
    monkeypatch.setattr(
        PretrainedBackbone, "_embed", lambda *args: (torch.randn_like(features(*args)[0]), features(*args)[1])
    )
    data, classifier = colours(train=20), ContinualClassifier.from_base(clip, "soft_nullspace")
    assert classifier.learn(data).method["features"] == 24 + 32
    assert classifier.evaluate(data)["accuracy"] == 100
    with pytest.raises(UsageError, match="text head has no use for head_depth"):
        start(clip, head_depth=0.5)


def test_the_memory_does_not_grow_with_the_images(clip):
    classifiers = [start(clip, "soft_nullspace", num_train_epochs=0) for _ in range(2)]
    for classifier, count in zip(classifiers, (8, 24), strict=True):
        classifier.learn(colours(train=count))
    assert classifiers[0].manifest.memory_bytes == classifiers[1].manifest.memory_bytes


def test_a_known_class_gains_images_and_one_class_can_be_added(clip, tasks):
    classifier, both = ContinualClassifier.from_base(clip), tasks[0]["train"]
    for rows in ([0], [1], range(2, 16)):
        classifier.learn(both.select(rows))
    assert classifier.state.open_head().memory["/counts_G"].tolist() == [1, 1, 7, 7]
    assert classifier.evaluate(tasks[0]["test"])["accuracy"] == 100


def test_methods_that_score_by_text_refuse_a_vision_only_checkpoint(checkpoints):
    with pytest.raises(UsageError, match="has no text tower"):
        start(checkpoints["vit"], "dmnsp")
