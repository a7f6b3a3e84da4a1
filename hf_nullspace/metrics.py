"""Continual-learning metrics, as arithmetic on an accuracy matrix.

`matrix[t][j]` is the accuracy on task j after training task t, in per cent, both counted from 0, or None where it
was not measured. `sizes[j]` is the number of test images of task j; without it, all tasks weigh the same. A metric
that is undefined, or that needs an entry that was not measured, is None.

Last and Avg follow the code behind the published DMNSP tables; forgetting, BWT and FWT follow its supplement.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean

Row = Sequence[float | None]
Matrix = Sequence[Row]


def step_accuracy(row: Row, sizes: Sequence[int] | None = None) -> float | None:
    """The accuracy over all test images of the tasks in `row`: A_t = Σ_j n_j a[t, j] / Σ_j n_j."""
    measured = [value for value in row if value is not None]
    if not row or len(measured) < len(row):
        return None
    return fmean(measured, None if sizes is None else sizes[: len(row)])


def last_accuracy(matrix: Matrix, sizes: Sequence[int] | None = None) -> float | None:
    """Last: the step accuracy after the last task."""
    return step_accuracy(matrix[-1][: len(matrix)], sizes)


def average_accuracy(matrix: Matrix, sizes: Sequence[int] | None = None) -> float | None:
    """Avg: the mean of the step accuracies A_1 … A_T."""
    return step_accuracy([step_accuracy(row[: t + 1], sizes) for t, row in enumerate(matrix)])


def forgetting(matrix: Matrix) -> float | None:
    """The mean, over all tasks but the last, of the best earlier accuracy less the final one."""

    def best(j: int) -> float | None:
        column = [row[j] for row in matrix[j:-1]]
        return None if None in column else max(value for value in column if value is not None)

    return _mean_difference((best(j), matrix[-1][j]) for j in range(len(matrix) - 1))


def backward_transfer(matrix: Matrix) -> float | None:
    """BWT: the mean, over all tasks but the last, of the final accuracy less that just after learning the task."""
    return _mean_difference((matrix[-1][j], matrix[j][j]) for j in range(len(matrix) - 1))


def forward_transfer(matrix: Matrix, initial: Row | None) -> float | None:
    """FWT: the mean, over all tasks but the first, of the accuracy just before the task less the untrained one."""
    if initial is None or any(len(matrix[j - 1]) <= j for j in range(1, len(matrix))):
        return None
    return _mean_difference((matrix[j - 1][j], initial[j]) for j in range(1, len(matrix)))


def summarize(
    matrix: Matrix, sizes: Sequence[int] | None = None, initial: Row | None = None, *, joint: bool = False
) -> dict[str, float | None]:
    """All metrics under their `results.json` names. `acc` is the unweighted mean of the last row.

    Args:
        initial: The untrained model's accuracy on each task, which FWT needs.
        joint: The matrix has one row, measured after learning all tasks at once. Only `last` and `acc` are defined.
    """
    final = matrix[-1] if joint else matrix[-1][: len(matrix)]
    return {
        "last": step_accuracy(final, sizes),
        "avg": None if joint else average_accuracy(matrix, sizes),
        "acc": step_accuracy(final),
        "forgetting": forgetting(matrix),
        "bwt": backward_transfer(matrix),
        "fwt": forward_transfer(matrix, initial),
    }


def _mean_difference(pairs: Iterable[tuple[float | None, float | None]]) -> float | None:
    return step_accuracy([None if a is None or b is None else a - b for a, b in pairs])
