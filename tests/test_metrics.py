import random

import evaluate
import pytest

import hf_nullspace
from hf_nullspace import metrics

SIZES = [200, 100, 100]
INITIAL = [70, 60, 50]
MATRIX = [[90, 64, 52], [92, 80, 56], [81, 70, 86]]
EXPECTED = {"last": 79.5, "avg": 85.833333, "acc": 79, "forgetting": 10.5, "bwt": -9.5, "fwt": 5}


def test_worked_vector():
    assert metrics.summarize(MATRIX, SIZES, INITIAL) == pytest.approx(EXPECTED)
    assert [metrics.step_accuracy(row[: t + 1], SIZES) for t, row in enumerate(MATRIX)] == [90, 88, 79.5]
    assert metrics.forgetting(MATRIX[:2]) == -2


def test_triangular_rows_give_acc_and_bwt():
    result = metrics.summarize([[80], [70, 90], [60, 85, 75]], initial=[1, 2, 3])
    assert (result["acc"], result["bwt"], result["fwt"]) == (pytest.approx(73.3333, abs=1e-4), -12.5, None)


def test_one_task_leaves_transfer_undefined():
    expected = {"last": 90, "avg": 90, "acc": 90, "forgetting": None, "bwt": None, "fwt": None}
    assert metrics.summarize([[90, 64, None]], SIZES, INITIAL) == expected


def test_joint_training_has_only_final_metrics():
    expected = {"last": 79.5, "avg": None, "acc": 79, "forgetting": None, "bwt": None, "fwt": None}
    assert metrics.summarize([MATRIX[-1]], SIZES, INITIAL, joint=True) == expected


def test_fwt_needs_the_next_task_measured():
    assert metrics.forward_transfer([[90, None], [80, 70]], [50, 50]) is None


@pytest.mark.parametrize("seed", range(20))
def test_invariants(seed):
    rng = random.Random(seed)
    count = rng.randint(2, 8)
    matrix = [[rng.uniform(0, 100) for _ in range(count)] for _ in range(count)]
    result = metrics.summarize(matrix, [7] * count)
    assert result["forgetting"] >= -result["bwt"] - 1e-9
    assert result["last"] == pytest.approx(sum(matrix[-1]) / count)


def test_evaluate_module():
    metric = evaluate.load(hf_nullspace.METRIC_PATH)
    matrix = [[90, 64, None], *MATRIX[1:]]
    result = metric.compute(accuracy_matrix=matrix, task_sizes=SIZES, initial_accuracy=INITIAL)
    assert result == pytest.approx(EXPECTED)
