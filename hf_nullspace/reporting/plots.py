"""A table's plots. Lines are means over seeds, and bands and bars are deviations."""

import io
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, product
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hf_nullspace import metrics
from hf_nullspace.reporting.comparison_tables import HEADINGS, Row, Spread, Table
from hf_nullspace.reporting.runs import Run, describe, order_of, spell

# More than these would not be legible. The rows with the best headline figure are drawn.
_MAX_LINES, _MAX_PANELS = 20, 6
_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "pdf.fonttype": 42,
    "lines.markersize": 3.5,
    "legend.frameon": False,
}
_LOOKS = [
    {"color": f"C{n}", "linestyle": line, "marker": mark}
    for (line, mark), n in product([("-", "o"), ("--", "s")], range(10))
]

Curve = Callable[[Run, int], float | None]
_BY_TASK: dict[str, Curve] = {
    "Accuracy on all tasks so far": lambda run, t: metrics.last_accuracy(run.accuracy_matrix[: t + 1], run.test_sizes),
    "Forgetting": lambda run, t: metrics.forgetting(run.accuracy_matrix[: t + 1]),
    "Forward transfer": lambda run, t: metrics.forward_transfer(run.accuracy_matrix[: t + 1], run.initial_accuracy),
    "Backward transfer": lambda run, t: metrics.backward_transfer(run.accuracy_matrix[: t + 1]),
}
_FIRST_AND_NEWEST: dict[str, Curve] = {
    "Accuracy on the first task": lambda run, t: run.accuracy_matrix[t][0],
    "Accuracy on the newest task": lambda run, t: run.accuracy_matrix[t][t],
}


class Plot(NamedTuple):
    name: str
    description: str
    files: dict[str, bytes]
    """By format."""


def draw(table: Table, formats: Sequence[str]) -> list[Plot]:
    """Every plot that the table has data for. One run alone has nothing to compare its cost with."""
    best = sorted(table.rows, key=lambda row: -(row.figures[table.headline] or Spread(0, None)).mean)[:_MAX_LINES]
    plots = []
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, description, figure in _figures(table, best):
            if figure:
                plots.append(Plot(name, description, {kind: _encoded(figure, kind) for kind in formats}))
    return plots


def _figures(table: Table, rows: list[Row]) -> Iterator[tuple[str, str, Figure | None]]:
    yield "curves", "Accuracy, forgetting and transfer by task", _curves(rows, _BY_TASK)
    yield "matrix", "The accuracy matrix", _matrices(rows[:_MAX_PANELS])
    yield "first_and_last", "Accuracy on the first and the newest task", _curves(rows, _FIRST_AND_NEWEST)
    yield "residuals", "Residuals by task and layer", _residuals(rows)
    yield "sweep", f"{HEADINGS[table.headline]} against each swept setting", _sweeps(table)
    yield "cost", "Time and memory by method", _costs(rows) if len(rows) > 1 else None


def _encoded(figure: Figure, kind: str) -> bytes:
    output = io.BytesIO()
    figure.savefig(output, format=kind, dpi=110, metadata={"CreationDate": None} if kind == "pdf" else None)
    figure.set_layout_engine("none")  # the next format keeps this layout
    return output.getvalue()


def _panels(count: int, columns: int, height: float = 3.1, legend: int = 0) -> tuple[Figure, list[Axes]]:
    columns, lines = min(columns, count), -(-count // columns)
    size = (10 if columns > 1 else 6.5, height * lines + 0.2 * -(-legend // 2))
    figure = Figure(size, layout="constrained")
    return figure, [figure.add_subplot(lines, columns, index + 1) for index in range(count)]


def _short(label: str, width: int = 44) -> str:
    return "\n".join(textwrap.wrap(label, width, max_lines=3))


def _series(axes: Axes, points: Sequence[tuple[float, Spread | None]], label: str, look: dict[str, Any]) -> None:
    if known := [(x, spread.mean, spread.deviation or 0) for x, spread in points if spread]:
        x, mean, deviation = np.array(known).T
        axes.plot(x, mean, label=label, **look)
        axes.fill_between(x, mean - deviation, mean + deviation, color=look["color"], alpha=0.15, linewidth=0)
        axes.grid(alpha=0.25)


def _legend(figure: Figure) -> None:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    columns = 4 if max(map(len, lines)) < 25 else 2
    figure.legend(lines.values(), [_short(label, 70) for label in lines], loc="outside lower center", ncols=columns)


def _curves(rows: list[Row], curves: dict[str, Curve]) -> Figure | None:
    """A run that learns all tasks at once has one point, at the end."""
    panels: dict[str, list[tuple[Row, dict[str, Any], list[tuple[float, Spread | None]]]]] = defaultdict(list)
    for (title, curve), (row, look) in product(curves.items(), zip(rows, _LOOKS, strict=False)):
        runs, count = row.variant.runs, len(row.variant.runs[0].tasks)
        points: list[tuple[float, Spread | None]] = [(count, row.figures["last"])]
        if not runs[0].is_joint:
            points = [(t + 1, Spread.of(curve(run, t) for run in runs)) for t in range(count)]
        if any(spread for _, spread in points) and (not runs[0].is_joint or title == next(iter(_BY_TASK))):
            panels[title].append((row, look, points))
    if not panels:
        return None
    figure, all_axes = _panels(len(panels), 3 if len(panels) == 3 else 2, legend=len(rows))
    for axes, (title, lines) in zip(all_axes, panels.items(), strict=True):
        for row, look, points in lines:
            _series(axes, points, row.variant.label, look)
        axes.set(title=title, xlabel="Tasks learned", ylabel="%" if title.startswith("Accuracy") else "Points")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _legend(figure)
    return figure


def _matrices(rows: list[Row]) -> Figure:
    figure, all_axes = _panels(len(rows), 3, height=3.2 if len(rows) > 1 else 4.8)
    means = [np.array([run.accuracy_matrix for run in row.variant.runs], dtype=float).mean(0) for row in rows]
    low, high = min(float(np.nanmin(mean)) for mean in means), max(float(np.nanmax(mean)) for mean in means)
    for axes, row, mean in zip(all_axes, rows, means, strict=True):
        count = mean.shape[1]
        image = axes.imshow(mean, vmin=low, vmax=high, extent=(-0.5, count - 0.5, count - 0.5, count - len(mean) - 0.5))
        axes.set(title=_short(row.variant.label, 36), xlabel="Tested on task", ylabel="After task")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        for t, j in np.argwhere(~np.isnan(mean)).tolist() if count <= (10 if len(rows) == 1 else 6) else ():
            colour = "black" if mean[t, j] - low > 0.55 * (high - low) else "white"
            axes.text(
                j,
                t + count - len(mean),
                f"{mean[t, j]:.1f}",
                ha="center",
                va="center",
                size=8,
                color=colour,
                in_layout=False,
            )
    figure.colorbar(image, ax=all_axes, label="Accuracy, %", shrink=0.85)
    return figure


def _residuals(rows: list[Row]) -> Figure | None:
    """By task as a mean over layers, and by layer as a mean over tasks."""
    measured = [
        (row, look)
        for row, look in zip(rows, _LOOKS, strict=False)
        if all(any(r.residuals or ()) for r in row.variant.runs)
    ]
    if not measured:
        return None
    figure, (by_task, by_layer) = _panels(2, 2, legend=len(measured))
    for row, look in measured:
        values_STL = np.array([[[*task.values()] for task in run.residuals or () if task] for run in row.variant.runs])
        for axes, table, first in ((by_task, values_STL.mean(2), 2), (by_layer, values_STL.mean(1), 0)):
            _series(axes, list(enumerate(map(Spread.of, table.T.tolist()), first)), row.variant.label, look)
    by_task.set(title="Residual, mean over layers", xlabel="Tasks learned", ylabel="‖ΔW X‖ / ‖X‖")
    by_layer.set(title="Residual, mean over tasks", xlabel="Trainable layer, from the input")
    for axes in (by_task, by_layer):
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _legend(figure)
    return figure


def _sweeps(table: Table) -> Figure | None:
    """One panel for each setting, with a line for each method and choice of its other swept settings."""
    lines: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in table.rows:
        for key in row.variant.swept:
            others = describe({name: value for name, value in row.variant.swept.items() if name != key})
            lines[key][f"{row.variant.method} ({others})" if others else row.variant.method].append(row)
    panels = {key: [line for line in own.items() if len(line[1]) > 1][:10] for key, own in lines.items()}
    panels = dict([panel for panel in panels.items() if panel[1]][:_MAX_PANELS])
    if not panels:
        return None
    labels = dict.fromkeys(label for own in panels.values() for label, _ in own)
    looks = dict(zip(labels, cycle(_LOOKS)))
    figure, all_axes = _panels(len(panels), 2, legend=len(labels))
    for axes, (key, own) in zip(all_axes, panels.items(), strict=True):
        # The values stand evenly spaced, which suits names, and numbers on any scale.
        values = sorted((row.variant.swept[key] for _, rows in own for row in rows), key=order_of)
        places = {text: place for place, text in enumerate(dict.fromkeys(map(spell, values)))}
        for label, rows in own:
            points = [(places[spell(row.variant.swept[key])], row.figures[table.headline]) for row in rows]
            _series(axes, sorted(points, key=lambda point: point[0]), label, looks[label])
        ticks = list(places.items())[:: -(-len(places) // 10)]
        axes.set_xticks([place for _, place in ticks], [_short(text, 16) for text, _ in ticks])
        axes.set(xlabel=key.removeprefix("method_args."), ylabel=f"{HEADINGS[table.headline]}, %")
    _legend(figure)
    return figure


def _costs(rows: list[Row]) -> Figure:
    figure, all_axes = _panels(3, 3, height=1.0 + 0.3 * len(rows))
    titles = {"minutes": "Time, minutes", "peak_memory_gb": "Peak memory, GB", "state_mb": "The method's memory, MB"}
    for axes, (key, title) in zip(all_axes, titles.items(), strict=True):
        spreads = [row.figures[key] or Spread(np.nan, None) for row in rows]
        colours = [look["color"] for look in _LOOKS[: len(rows)]]
        axes.barh(
            range(len(rows)), [s.mean for s in spreads], xerr=[s.deviation or np.nan for s in spreads], color=colours
        )
        axes.set(title=title, yticks=[], ylim=(len(rows) - 0.4, -0.6), xlim=(0, None))
    all_axes[0].set_yticks(range(len(rows)), [_short(row.variant.label) for row in rows])
    return figure
