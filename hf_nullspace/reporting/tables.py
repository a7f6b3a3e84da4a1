"""Plain-text tables for the terminal."""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from hf_nullspace.metrics import step_accuracy

_METRICS = {"last": "Last", "avg": "Avg", "forgetting": "Forgetting", "bwt": "BWT", "fwt": "FWT"}


def format_table(rows: Sequence[Sequence[Any]], align: str = ">") -> str:
    """Columns two spaces apart. The first is flush left, and the others follow `align`."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{align if i else '<'}{widths[i]}}" for i, cell in enumerate(row)).rstrip() for row in cells
    )


def printable(text: str) -> str:
    """With escapes for control characters and undecodable bytes, so that a name cannot break a line or a terminal."""
    return re.sub("[\0-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def closing_table(results: Mapping[str, Any]) -> str:
    """A run's accuracy task by task, its metrics and its time."""
    matrix, num_tasks = results["accuracy_matrix"], len(results["tasks"])
    class_counts = list(accumulate(map(len, results["tasks"])))
    rows: list[list[Any]] = [["Tasks", "Classes", "Accuracy", "First task", "Newest task"]]
    # A run that learns all tasks at once has only the last row.
    for task, row in enumerate(matrix, num_tasks - len(matrix)):
        rows.append(
            [task + 1, class_counts[task], step_accuracy(row[: task + 1], results["test_sizes"]), row[0], row[task]]
        )
    metrics = [
        ["Method", *_METRICS.values(), "Zero-shot"],
        [results["method"], *(results["metrics"][key] for key in _METRICS), results["zero_shot"]],
    ]
    if results["config"]["eval_batch_statistics"]:
        metrics[1][0] += ", with batch statistics"
        metrics.append(["the saved model", *(results["saved_model_metrics"][key] for key in _METRICS), None])
    time = "Seconds: {total:.0f} in all, {train:.0f} training, {eval:.0f} evaluating, {compile:.0f} compiling"
    warning = below_zero_shot(results["metrics"]["last"], results["zero_shot"])
    parts = [
        format_table(rows),
        format_table(metrics),
        warning and f"This run {warning}",
        time.format(**results["seconds"]),
    ]
    return "\n\n".join(filter(None, parts))


def below_zero_shot(last: float | None, zero_shot: float | None) -> str | None:
    """The end of a sentence about a run that left the model worse than it found it."""
    if last is None or zero_shot is None or round(last, 2) >= round(zero_shot, 2):
        return None
    return f"ended below its own zero-shot accuracy: {last:.2f}%, compared with {zero_shot:.2f}% with no training."


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.2f}" if isinstance(value, float) else printable(str(value))
