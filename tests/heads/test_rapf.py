import pytest
import torch
from torch.nn.functional import cross_entropy, normalize
from torch.testing import assert_close
from transformers import TrainerCallback

from hf_nullspace import UsageError
from hf_nullspace.backbones.linear import Linear
from hf_nullspace.heads.rapf import RAPF, RAPFConfig, Replayed, _Model, covariance_factor, fused, hard_pairs
from tests.support import start


def test_fusion_worked_numbers():
    result = fused(torch.diag(torch.tensor([2.0, 1])), torch.tensor([[3, 0.2], [-0.4, 1]]), 0.5)
    assert_close(result, torch.tensor([[3, 0.14], [-0.36, 1]]))


@pytest.mark.parametrize("seed", range(5))
def test_fusion_keeps_between_b_and_all_of_the_change(seed):
    torch.manual_seed(seed)
    (old, new), bias = torch.randn(2, 6, 6), float(torch.rand(()))
    assert_close(fused(old, new, 1), new)
    assert torch.equal(fused(old, old, bias), old)
    assert bias * (new - old).norm() <= (fused(old, new, bias) - old).norm() <= (new - old).norm()
    flipped = torch.linalg.svd(old).U * torch.randn(6).sign()
    change = flipped.T @ (new - old)
    expected = old + flipped @ ((change.abs() / change.abs().max() + bias).clamp(max=1) * change)
    assert_close(fused(old, new, bias), expected, atol=1e-4, rtol=0)


def test_a_pair_is_hard_when_its_cosine_is_high():
    torch.manual_seed(0)
    old, new = normalize(torch.randn(2, 5, 3), dim=2)
    assert [len(hard_pairs(old, new, alpha)) for alpha in (0, 2.01)] == [0, 25]
    assert torch.equal(hard_pairs(old, new, 0.9), torch.nonzero(old @ new.T > 1 - 0.9**2 / 2))


@pytest.mark.parametrize(
    ("rows", "shrinkage", "expected"),
    [
        ([[0, 0], [2, 4]], False, [[2.0001, 4], [4, 8.0001]]),
        ([[0, 0], [2, 4]], True, [[7.0002, 8], [8, 13.0002]]),
        ([[1, 5]], False, [[1e-4, 0], [0, 1e-4]]),
    ],
)
def test_covariances(rows, shrinkage, expected):
    factor = covariance_factor(torch.tensor(rows).float(), shrinkage)
    assert_close(factor @ factor.T, torch.tensor(expected), atol=2e-6, rtol=0)


def test_the_identity_is_zero_shot_and_scale_changes_nothing():
    z, head, matrix = torch.randn(4, 6), Linear(torch.randn(3, 6), torch.zeros(3)), torch.randn(6, 6)
    plain, once, scaled = (RAPF(None, head, {"map": W}, dict).scores(z) for W in (torch.eye(6), matrix, 7 * matrix))
    assert_close(plain, head(normalize(z, dim=1)))
    assert_close(scaled, once)


def test_the_loss_is_cross_entropy_with_replay_and_a_hinge():
    means = torch.tensor([[0.6, 0.8, 0], [0, 1, 0]])  # with no spread, every draw is the mean
    old = {"means_CD": means, "factors_CDD": torch.zeros(2, 3, 3), "pairs_P2": torch.tensor([[0, 1], [0, 2], [1, 2]])}
    model = _Model(RAPFConfig(replay_samples=2), torch.eye(3), weight_CD=5 * torch.eye(3), **old)
    loss = model(torch.tensor([[0.0, 0, 3]]), torch.tensor([2]), replayed=(1,))["loss"]
    assert_close(loss, cross_entropy(5 * torch.eye(3)[[2, 1, 1]], torch.tensor([2, 1, 1])) + (0.1 + 0.8 - 0.6) / 3)


def test_an_epoch_cycles_through_the_old_classes():
    replay = Replayed(RAPFConfig(replay_classes=2), 5, 100)
    drawn = [c for _ in range(5) for c in replay({}, 0, 5)["replayed"]]
    assert sorted(drawn[:5]) == list(range(5)) and drawn[5:] == drawn[:5]


@pytest.mark.parametrize(
    ("steps", "samples", "old", "classes"), [(50, 20, 90, 2), (38, 10, 180, 5), (19, 10, 180, 10), (10, 20, 90, 10)]
)
def test_the_replay_is_the_published_one_at_full_size_and_keeps_up_on_less_data(steps, samples, old, classes):
    assert len(Replayed(RAPFConfig(replay_samples=samples), old, 32 * steps)({}, 0, steps)["replayed"]) == classes


@pytest.mark.parametrize(
    ("method", "epochs", "factors"), [("rapf", 12, [1] * 4 + [0.1] * 6 + [0.01] * 2), ("proof", 3, [1, 0.75, 0.25])]
)
def test_the_rate_steps_by_epoch(method, epochs, factors, clip, tasks):
    rates = []

    class Rates(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
            rates.append(optimizer.param_groups[0]["lr"] / args.learning_rate)

    start(clip, method, num_train_epochs=epochs, warmup_steps=0).learn(tasks[0], callbacks=[Rates()])
    assert rates == pytest.approx([factor for factor in factors for _ in range(2)])


def test_a_small_task_does_not_drown_in_the_replay():
    assert len(Replayed(RAPFConfig(), 3, 10)({}, 0, 1)["replayed"]) == 7  # 70 samples for its 10 images, not 2,000


def test_a_task_that_ends_far_below_zero_shot_is_refused(clip, tasks, monkeypatch):
    classifier, data = start(clip, "rapf"), tasks[0]["train"]
    z = normalize(classifier.backbone.read(data["image"]).features())
    means = torch.stack([z[torch.tensor(data["label"][:]) == label].mean(0) for label in (0, 1)])
    monkeypatch.setattr(classifier.backbone.text, "linear", lambda e: Linear(normalize(means), torch.zeros(2)))
    monkeypatch.setattr(RAPF, "scores", lambda self, z: -self.linear(z))
    monkeypatch.setattr("hf_nullspace.heads.rapf._Model.mapped", lambda self, z: z + 0 * self.map_DD.sum())
    with pytest.raises(UsageError, match="too small for the method: it would get 0%"):
        classifier.learn(data)
    assert not classifier.classes
