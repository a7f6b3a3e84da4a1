"""The metrics of `hf_nullspace.metrics` as an `evaluate` module."""

import datasets
import evaluate

from hf_nullspace.metrics import Matrix, Row, summarize

_INPUTS = """
Args:
    accuracy_matrix: Row t, column j is the accuracy on task j after training task t, or None. `add` takes one row.
    task_sizes: The number of test images of each task. By default all tasks weigh the same.
    initial_accuracy: The untrained model's accuracy on each task, for `fwt`.

Returns:
    `last`, `avg`, `acc`, `forgetting`, `bwt` and `fwt`; None where one is undefined.
"""


class ContinualAccuracy(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="Accuracy, forgetting and transfer over a sequence of tasks.",
            citation="",
            inputs_description=_INPUTS,
            features=datasets.Features({"accuracy_matrix": datasets.List(datasets.Value("float64"))}),
        )

    def _compute(
        self, accuracy_matrix: Matrix, task_sizes: list[int] | None = None, initial_accuracy: Row | None = None
    ) -> dict[str, float | None]:
        return summarize([list(row) for row in accuracy_matrix], task_sizes, initial_accuracy)
