import pytest
import torch
from torch.testing import assert_close

from hf_nullspace.backbones.linear import Linear
from hf_nullspace.heads.class_statistics import ClassStatistics
from hf_nullspace.heads.gaussian_fit import Metric, fit_gaussian_head


def blobs(counts, size=12, spread=1.0, seed=0):
    """Points around fixed class centres, and their labels."""
    centres = torch.randn(len(counts), size, generator=torch.Generator().manual_seed(99), dtype=torch.float64)
    labels = torch.repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(labels), size, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return centres[labels] + spread * noise, labels


def statistics_of(z, labels):
    return ClassStatistics.empty(z.shape[1]).add(z, labels)


def accuracy(head, z, labels):
    return float((head(z.float()).argmax(1) == labels).double().mean())


def test_statistics_worked_numbers():
    z = torch.tensor([[0.0, 0], [2, 0], [5, 1], [5, 5]], dtype=torch.float64)
    statistics = statistics_of(z, torch.tensor([0, 0, 1, 1]))
    assert statistics.means_CD.tolist() == [[1, 0], [5, 3]]
    assert statistics.covariance_DD.tolist() == [[1, 0], [0, 4]]


@pytest.mark.parametrize("cut", range(1, 12))
def test_adding_in_parts_equals_adding_at_once(cut):
    z, labels = blobs([5, 1, 6])
    assert_close(statistics_of(z[:cut], labels[:cut]).add(z[cut:], labels[cut:]), statistics_of(z, labels))


def test_a_shift_moves_the_means_and_nothing_else():
    old, new = statistics_of(*blobs([9, 9])), blobs([30], seed=1)[0]
    assert_close(old.carried(new, new + 0.5), old._replace(means_CD=old.means_CD + 0.5))


def test_drift_is_ridge_regression_with_left_out_residuals():
    old, before = statistics_of(*blobs([9, 9], size=4)), blobs([15], size=4, seed=1)[0]
    after = before + before.roll(1, 1).tanh()
    ridge = 0.3 * (before - before.mean(0)).square().sum() / 4

    def fit(x, delta):
        centred = x - x.mean(0)
        A = torch.linalg.inv(centred.T @ centred + ridge * torch.eye(4)) @ centred.T @ (delta - delta.mean(0))
        return A, lambda points: delta.mean(0) + (points - x.mean(0)) @ A

    delta = after - before
    A, drift = fit(before, delta)
    others = [torch.arange(15) != i for i in range(15)]
    left = torch.stack([delta[i] - fit(before[rows], delta[rows])[1](before[i]) for i, rows in enumerate(others)])
    stretch, carried = torch.eye(4) + A, old.carried(before, after)
    assert_close(carried.means_CD, old.means_CD + drift(old.means_CD))
    assert_close(carried.covariance_DD, stretch.T @ old.covariance_DD @ stretch + left.T @ left / 15)


def test_one_image_gives_a_finite_drift():
    old, image = statistics_of(*blobs([3, 3])), torch.ones(1, 12, dtype=torch.float64)
    assert all(part.isfinite().all() for part in old.carried(image, 2 * image))


@pytest.mark.parametrize("count", [3, 40])
def test_stand_ins_spread_as_the_images_did(count):
    statistics = statistics_of(*blobs([count, count]))
    draws = statistics.sample(torch.zeros(40_000, dtype=torch.long), torch.Generator().manual_seed(0))
    assert_close(draws.mean(0), statistics.means_CD[0], atol=0.05, rtol=0)
    assert_close(draws.T.cov(), statistics.scatter_DD / (2 * count), atol=0.08, rtol=0.05)


def test_left_out_scores_equal_refitting_without_the_image():
    z, labels = blobs([4, 2, 5])
    statistics = statistics_of(z, labels)
    metric = Metric(statistics, torch.linalg.eigh(statistics.covariance_DD), 0.3)
    t, ridge = metric.unseen_distance, 0.3 * statistics.covariance_DD.trace() / 12

    for i, actual in enumerate(metric.left_out_scores(z, labels)):
        rest = statistics_of(z[torch.arange(11) != i], labels[torch.arange(11) != i])
        precision = torch.linalg.inv(rest.scatter_DD / statistics.degrees + ridge * torch.eye(12))
        distances = ((z[i] - rest.means_CD) @ precision * (z[i] - rest.means_CD)).sum(1)
        assert_close(actual, (t / rest.counts_C - distances) / (2 * t))


def test_with_equal_counts_it_is_the_linear_discriminant():
    z, labels = blobs([6, 6, 6])
    statistics = statistics_of(z, labels)
    metric = Metric(statistics, torch.linalg.eigh(statistics.covariance_DD), 0.1)
    shrunk = statistics.covariance_DD + 0.1 * statistics.covariance_DD.trace() / 12 * torch.eye(12)
    w = statistics.means_CD @ torch.linalg.inv(shrunk)
    expected = z @ w.T - (statistics.means_CD * w).sum(1) / 2
    assert_close((metric.head()(z) * metric.unseen_distance).log_softmax(1), expected.log_softmax(1))


def test_a_large_class_does_not_win_by_its_size():
    z, labels = blobs([1, 2, 200], size=200, spread=2.0)
    head = fit_gaussian_head(statistics_of(z, labels), None, z, labels).head
    test, truth = blobs([300] * 3, size=200, spread=2.0, seed=1)
    assert min(accuracy(head, test[truth == c], truth[truth == c]) for c in range(3)) > 0.9


def test_scores_are_usable_as_probabilities():
    z, labels = blobs([30] * 8, spread=1.7)
    head = fit_gaussian_head(statistics_of(z, labels), None, z, labels).head
    test, truth = blobs([300] * 8, spread=1.7, seed=1)
    assert 0.5 < accuracy(head, test, truth) < 0.9
    assert head(test.float()).softmax(1).amax(1).mean() == pytest.approx(accuracy(head, test, truth), abs=0.07)


@pytest.mark.parametrize("count", [1, 4])
def test_good_names_are_used_and_misleading_ones_are_not(count):
    z, labels = blobs([count] * 12, size=30, spread=1.5)
    centres = blobs([1] * 12, size=30, spread=0)[0].float()
    good = Linear(centres / 2, -centres.square().sum(1) / 4)
    fits = [
        fit_gaussian_head(statistics_of(z, labels), text, z, labels)
        for text in (good, Linear(*(p.roll(1, 0) for p in good)))
    ]
    assert fits[0].settings["text_weight"] >= 0.65 and fits[1].settings["text_weight"] == 0


def test_copies_of_one_image_give_a_finite_head():
    z, labels = blobs([3, 3], spread=0)
    head = fit_gaussian_head(statistics_of(z, labels), None, z, labels).head
    assert head.weight.isfinite().all() and accuracy(head, z, labels) == 1


def test_the_nearest_rivals_choose_the_settings_that_all_classes_would(monkeypatch):
    torch.manual_seed(0)
    means, labels = torch.randn(300, 16).double(), torch.arange(300).repeat(3)
    z = means[labels] + 0.7 * torch.randn(900, 16)
    statistics, text = (
        ClassStatistics.empty(16).add(z, labels),
        Linear(means.float() + torch.randn(300, 16), torch.zeros(300)),
    )
    quick = fit_gaussian_head(statistics, text, z[:300], labels[:300])
    monkeypatch.setattr("hf_nullspace.heads.gaussian_fit._MAX_RIVALS", 300)
    assert fit_gaussian_head(statistics, text, z[:300], labels[:300]).settings == quick.settings
