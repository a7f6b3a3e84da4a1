"""A comparison as a table: the mean and the deviation of each metric over a variant's seeds."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

from hf_nullspace.reporting.published import Published, published
from hf_nullspace.reporting.runs import Comparison, Run, Variant
from hf_nullspace.reporting.tables import below_zero_shot

HEADINGS = {
    "last": "Last",
    "avg": "Avg",
    "acc": "ACC",
    "forgetting": "Forgetting",
    "bwt": "BWT",
    "fwt": "FWT",
    "saved_model_acc": "Saved ACC",
    "stored_images": "Stored images",
    "minutes": "Minutes",
    "peak_memory_gb": "Peak GB",
    "state_mb": "State MB",
}


class Spread(NamedTuple):
    mean: float
    deviation: float | None
    """The sample standard deviation; None for one run."""

    @classmethod
    def of(cls, values: Iterable[float | None]) -> Spread | None:
        """None unless every run has a value."""
        given = list(values)
        known = [value for value in given if value is not None]
        if len(known) < len(given) or not known:
            return None
        return cls(fmean(known), stdev(known) if len(known) > 1 else None)

    def __str__(self) -> str:
        return f"{self.mean:z.2f}" if self.deviation is None else f"{self.mean:z.2f} ± {self.deviation:.2f}"


@dataclass(frozen=True)
class Row:
    variant: Variant
    figures: dict[str, Spread | None]
    published: Published | None


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[Row]

    @classmethod
    def of(cls, comparison: Comparison) -> Table:
        rows = []
        for variant in comparison.variants:
            values = [_values(run) for run in variant.runs]
            figures = {key: Spread.of(own.get(key) for own in values) for key in HEADINGS}
            rows.append(Row(variant, figures, published(variant.runs[0])))
        return cls(comparison.title, rows)

    @property
    def headline(self) -> str:
        """The conv nets' paper reports ACC, and the other Last."""
        return "acc" if self.rows[0].figures["saved_model_acc"] else "last"

    def cells(self) -> list[list[str]]:
        """A line of headings, and one for each row. A column with nothing in it is left out."""
        shown = (
            ["acc", "saved_model_acc", "bwt"] if self.headline == "acc" else ["avg", "last", "forgetting", "bwt", "fwt"]
        )
        columns = {
            "Method": [row.variant.label for row in self.rows],
            "Seeds": [str(len(row.variant.runs)) for row in self.rows],
            **{HEADINGS[key]: [str(row.figures[key] or "-") for row in self.rows] for key in shown},
            "Stored images": [f"{f.mean:.0f}" if (f := row.figures["stored_images"]) else "-" for row in self.rows],
        }
        for key in shown:
            figures = [row.published.metrics.get(key) if row.published else None for row in self.rows]
            columns[f"Published {HEADINGS[key]}"] = ["-" if figure is None else f"{figure:.2f}" for figure in figures]
        kept = [[heading, *cells] for heading, cells in columns.items() if set(cells) != {"-"}]
        return [list(line) for line in zip(*kept, strict=True)]

    def notes(self) -> list[str]:
        zero_shot = Spread.of(run.zero_shot for row in self.rows for run in row.variant.runs)
        first = self.rows[0].variant.runs[0].zero_shot
        notes = [row.published.note for row in self.rows if row.published and row.published.note]
        for row in self.rows:
            last, own = row.figures["last"], Spread.of(run.zero_shot for run in row.variant.runs)
            if warning := last and own and below_zero_shot(last.mean, own.mean):
                notes.append(f"{row.variant.label} {warning}")
        return [*([f"Zero-shot accuracy: {first:.2f}."] if zero_shot else []), *dict.fromkeys(notes)]


def _values(run: Run) -> dict[str, float | None]:
    def scaled(value: float | None, unit: float) -> float | None:
        return None if value is None else value / unit

    saved = run.saved_model_metrics if run.config.get("eval_batch_statistics") else None
    return run.metrics | {
        "saved_model_acc": saved["acc"] if saved else None,
        "stored_images": run.stored_images,
        "minutes": scaled((run.seconds or {}).get("total"), 60),
        "peak_memory_gb": scaled(run.peak_memory_bytes, 1e9),
        "state_mb": scaled(run.state_bytes, 1e6),
    }
