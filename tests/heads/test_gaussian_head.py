import pytest
import torch
from torch.testing import assert_close

from hf_nullspace.backbones.head_scores import UNKNOWN_BELOW, class_logits, familiarity
from hf_nullspace.backbones.linear import Linear
from hf_nullspace.heads.discriminant import drift
from hf_nullspace.heads.discriminant.bursts import find_bursts
from hf_nullspace.heads.discriminant.edits import Correction, corrected
from hf_nullspace.heads.discriminant.evidence import brier_scores, grid_losses
from hf_nullspace.heads.discriminant.memory import Memory
from hf_nullspace.heads.discriminant.metric import Metric, Trials
from hf_nullspace.heads.discriminant.pooling import pool
from hf_nullspace.heads.discriminant.statistics import ClassStatistics
from hf_nullspace.heads.suspects import find_suspects
from hf_nullspace.heads.trials import Examiner, hold_out


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def blobs(counts, size=12, spread=1.0, seed=0):
    """Points around fixed class centres, and their labels."""
    labels = torch.repeat_interleave(torch.tensor(counts))
    centres = torch.randn(len(counts), size, generator=seeded(99), dtype=torch.float64)
    noise = torch.randn(len(labels), size, generator=seeded(seed), dtype=torch.float64)
    return (centres[labels] + spread * noise).float(), labels


def statistics_of(z, labels):
    return ClassStatistics.empty(z.shape[1]).add(z, labels, 0)


def learned(*tasks, names=None, bursts=None, judges=False):
    """The candidate after these pairs of points and labels."""
    size = tasks[0][0].shape[1]
    memory, count = Memory.empty(size), 0
    for index, (z, labels) in enumerate(tasks):
        count, own = max(count, int(labels.max()) + 1), torch.arange(len(z)) if bursts is None else bursts
        examiner = Examiner(index, labels, own, torch.ones(len(z), dtype=torch.bool), count, size, 0, judges)
        candidate = examiner.examine(memory, z, names)
        memory = candidate.memory
    return candidate


def accuracy(candidate, z, labels):
    return float((class_logits(z, candidate.fit.tensors).argmax(1) == labels).double().mean())


def confidence(candidate, z):
    return float(class_logits(z, candidate.fit.tensors).softmax(1).amax(1).mean())


def test_statistics_worked_numbers():
    means = pool(statistics_of(torch.tensor([[0.0, 0], [2, 0], [5, 1], [5, 5]]), torch.tensor([0, 0, 1, 1])))
    assert means.means_RD.tolist() == [[1, 0], [5, 3]]
    assert means.covariance_DD.tolist() == [[1, 0], [0, 4]]


@pytest.mark.parametrize("cut", [10, 21, 30, 50])
def test_parts_of_one_kind_pool_to_what_they_are_at_once(cut):
    z, labels = blobs([20, 20, 20], size=40)
    parts, whole = (
        pool(statistics_of(z[:cut], labels[:cut]).add(z[cut:], labels[cut:], 1)),
        pool(statistics_of(z, labels)),
    )
    assert_close(parts[1:], whole[1:])


def test_a_class_that_gains_another_kind_keeps_the_first():
    (test, truth), other = blobs([200] * 4, seed=1), blobs([15, 0, 0, 0], seed=2)[0] + 4
    before, after = learned(blobs([15] * 4)), learned(blobs([15] * 4), (other, torch.zeros(15, dtype=torch.long)))
    assert after.fit.tensors["other_classes"].tolist() == [0]
    assert accuracy(after, test[:200], truth[:200]) > accuracy(before, test[:200], truth[:200]) - 0.03
    assert accuracy(after, test[:200] + 4, truth[:200]) == 1


def test_a_shift_moves_the_means_and_nothing_else():
    old, new = statistics_of(*blobs([9, 9])), blobs([30], seed=1)[0]
    expected = old._replace(batches=old.batches._replace(means_GD=old.batches.means_GD + 0.5))
    assert_close(drift.carried(old, new, new + 0.5), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("size", "noise"), [(4, 0.0), (4, 9.0), (20, 0.3)])
def test_drift_is_the_ridge_regression_with_the_smallest_left_out_residuals(size, noise):
    old, before = statistics_of(*blobs([9, 9], size)), blobs([15], size, seed=1)[0]
    delta = before.roll(1, 1).tanh() + noise * torch.randn(15, size, generator=seeded(2))
    unit = (before - before.mean(0)).square().sum() / size

    def fit(x, delta, ridge):
        centred = x - x.mean(0)
        A = torch.linalg.inv(centred.T @ centred + ridge * unit * torch.eye(size)) @ centred.T @ (delta - delta.mean(0))
        return A, lambda points: delta.mean(0) + (points - x.mean(0)) @ A

    def left(ridge):
        others = enumerate(~torch.eye(15, dtype=torch.bool))
        return torch.stack([delta[i] - fit(before[rows], delta[rows], ridge)[1](before[i]) for i, rows in others])

    ridge = min(drift.RIDGES, key=lambda ridge: left(ridge).square().sum())
    (A, movement), carried = fit(before, delta, ridge), drift.carried(old, before, before + delta)
    stretch, means = torch.eye(size) + A, old.batches.means_GD
    assert_close(carried.batches.means_GD, means + movement(means), atol=1e-4, rtol=1e-4)
    expected = stretch.T @ old.scatter_DD @ stretch + left(ridge).T @ left(ridge) * 16 / 15
    assert_close(carried.scatter_DD, expected, atol=1e-2, rtol=1e-4)


def test_one_image_gives_a_finite_drift():
    carried = drift.carried(statistics_of(*blobs([3, 3])), torch.ones(1, 12), torch.full((1, 12), 2.0))
    assert all(part.isfinite().all() for part in (*carried.batches, *carried[1:]))


@pytest.mark.parametrize("count", [3, 40])
def test_stand_ins_spread_as_the_images_did(count):
    statistics = statistics_of(*blobs([count, count]))
    draws = statistics.sample(torch.zeros(40_000, dtype=torch.long), seeded())
    assert_close(draws.mean(0), statistics.batches.means_GD[0], atol=0.05, rtol=0)
    assert_close(draws.T.cov(), statistics.scatter_DD / (2 * count), atol=0.08, rtol=0.05)


def test_earlier_tasks_have_stand_ins_even_if_the_new_one_has_all_their_classes():
    z, labels = blobs([20, 20], seed=1)
    candidate = learned(blobs([20, 20]), (z + 5, labels), judges=True)
    assert candidate.stand_ins.batches_N.unique().tolist() == [0, 1] and candidate.old_accuracy > 90


def test_left_out_scores_equal_refitting_without_the_burst():
    (z, labels), bursts = blobs([4, 2, 5]), torch.tensor([0, 1, 1, 2, 3, 4, 5, 6, 5, 5, 6])
    means = pool(statistics_of(z, labels))
    metric, values = Metric(means), torch.linalg.eigvalsh(means.covariance_DD)
    seen, ridge = (values / (values + 0.3 * values.mean())).sum(), 0.3 * values.mean()
    t = min(seen / (1 - seen / 8), 12 / 0.3)

    for i, actual in enumerate(metric.left_out(0.3, metric.turned(z), labels, Trials(z, labels, bursts).by_size())):
        rest = statistics_of(z[bursts != bursts[i]], labels[bursts != bursts[i]])
        away = z[i] - rest.batches.means_GD
        distances = (away @ torch.linalg.inv(rest.scatter_DD / 8 + ridge * torch.eye(12)) * away).sum(1)
        assert_close(actual, (t / rest.batches.counts_G - distances) / (2 * t), atol=1e-4, rtol=1e-3)


def test_with_equal_counts_it_is_the_linear_discriminant():
    z, labels = blobs([6, 6, 6])
    means = pool(statistics_of(z, labels))
    w = means.means_RD @ torch.linalg.inv(means.covariance_DD + 0.1 * means.covariance_DD.trace() / 12 * torch.eye(12))
    pair = Linear(*Metric(means).linear(0.1))(z), z @ w.T - (means.means_RD * w).sum(1) / 2
    actual, expected = (scores - scores.mean(1, keepdim=True) for scores in pair)
    assert_close(actual / actual.norm(), expected / expected.norm())


@pytest.mark.parametrize(("classes", "tolerance"), [(20, 1e-4), (300, 0.02)])
def test_the_grid_holds_the_brier_scores_of_its_settings(classes, tolerance):
    labels, (scores, text) = torch.arange(200) % classes, torch.randn(2, 200, classes, generator=seeded())
    scores[torch.arange(200), labels] += 3
    losses = grid_losses(scores, text, labels, torch.full((200,), 1 / 200))
    for place, sharpness, text_weight in [((0, 0), 0.25, 0), ((6, 7), 2, 0.4), ((24, 11), 1024, 1.6)]:
        expected = brier_scores(sharpness * scores + text_weight * text, labels).mean()
        assert_close(losses[place], expected, atol=tolerance, rtol=0)


def test_a_large_class_does_not_win_by_its_size():
    candidate = learned(blobs([1, 2, 200], size=200, spread=2.0))
    test, truth = blobs([300] * 3, size=200, spread=2.0, seed=1)
    assert min(accuracy(candidate, test[truth == c], truth[truth == c]) for c in range(3)) > 0.9


def test_scores_are_usable_as_probabilities_and_one_more_image_barely_moves_them():
    first, (test, truth) = blobs([30] * 8, spread=1.7), blobs([300] * 8, spread=1.7, seed=1)
    before, after = learned(first), learned(first, (test[:1], truth[:1]))
    assert 0.5 < accuracy(before, test, truth) < 0.9
    assert confidence(before, test) == pytest.approx(accuracy(before, test, truth), abs=0.07)
    assert confidence(after, test) == pytest.approx(confidence(before, test), abs=0.01)


@pytest.mark.parametrize("count", [1, 4])
def test_good_names_are_used_and_misleading_ones_are_not(count):
    task, centres = blobs([count] * 12, size=30, spread=1.5), blobs([1] * 12, size=30, spread=0)[0]
    good = Linear(centres / 2, -centres.square().sum(1) / 4)
    weights = [learned(task, names=n).fit.settings.text_weight for n in (good, Linear(*(p.roll(1, 0) for p in good)))]
    assert weights[0] >= 0.65 * 2**-0.25 and weights[1] == 0


def test_copies_of_one_image_give_a_finite_head():
    z, labels = blobs([3, 3], spread=0)
    candidate = learned((z, labels))
    assert all(tensor.isfinite().all() for tensor in candidate.fit.tensors.values())
    assert accuracy(candidate, z, labels) == 1


def test_about_one_familiar_image_in_twenty_is_unknown_and_all_foreign_ones_are():
    z, labels = blobs([60] * 6, size=40, spread=1.5)
    head = learned((z[:180], labels[:180]), (z[180:], labels[180:])).fit.tensors
    test = blobs([300] * 6, size=40, spread=1.5, seed=1)[0]
    assert 0.02 < (familiarity(test, head) < UNKNOWN_BELOW).double().mean() < 0.09
    assert familiarity(test + 3, head).max() < UNKNOWN_BELOW


def test_near_copies_stay_together_and_do_not_flatter_the_accuracy():
    shots, labels = blobs([8] * 10, size=60, spread=4.0)
    jitter = 0.2 * torch.randn(400, 60, generator=seeded(3))
    z, labels = shots.repeat_interleave(5, 0) + jitter, labels.repeat_interleave(5)
    bursts = find_bursts(z, z[:, :20], labels)
    assert bursts.tolist() == (torch.arange(400) // 5 * 5 + 4).tolist()
    held = hold_out(labels, bursts, seeded())
    assert held.sum() == 50 and not torch.isin(bursts[held], bursts[~held]).any()

    candidate = learned((z, labels), bursts=bursts)
    trial, truth = candidate.held_out(torch.ones_like(held)), accuracy(candidate, *blobs([100] * 10, 60, 4.0, seed=1))
    assert trial.bursts == 80 and abs((trial.labels == trial.predictions).double().mean() - truth) < 0.12 < 0.7 - truth


def test_held_out_images_come_from_every_class_that_can_spare_one():
    labels = torch.repeat_interleave(torch.tensor([1, 2, 797]))
    assert labels[hold_out(labels, torch.arange(800), seeded())].bincount().tolist() == [0, 1, 100]


def test_forgetting_a_task_of_mixed_up_labels_takes_its_scatter_too():
    first, (z, labels) = blobs([20] * 4), blobs([10] * 4, seed=1)
    memory = learned(first, (z, labels[torch.randperm(40, generator=seeded())])).memory
    forgot = corrected(memory, Correction(dict.fromkeys((1, c) for c in range(4)), [0, 1, 2, 3]))
    clean = learned(first).memory
    assert_close((forgot.statistics.batches, forgot.evidence), (clean.statistics.batches, clean.evidence))
    assert_close(forgot.statistics.scatter_DD, clean.statistics.scatter_DD, atol=1e-2, rtol=0)


def test_a_stray_image_and_a_whole_folder_under_the_wrong_name_are_suspects():
    z, labels = blobs([30] * 4, size=30)
    wrong = labels.index_fill(0, torch.tensor([7]), 2)
    assert [suspect[:2] for suspect in find_suspects(learned((z, wrong)), wrong, None)] == [(7, 0)]

    more, threes = blobs([20, 0, 0, 0], size=30, seed=1)[0], torch.full((20,), 3)
    suspects = find_suspects(learned((z, labels), (more, threes)), threes, learned((z, labels)).fit.tensors)
    assert len(suspects) >= 17 and {suspect.looks_like for suspect in suspects} == {0}
