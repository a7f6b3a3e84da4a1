"""The files of a report."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from hf_nullspace.errors import require
from hf_nullspace.files import write_together
from hf_nullspace.reporting import formats
from hf_nullspace.reporting.comparison_tables import Table
from hf_nullspace.reporting.plots import Plot, draw
from hf_nullspace.reporting.runs import compare, find_runs, parse_run

logger = logging.getLogger(__name__)

PAGE, _PLOTS = "report.html", "report_plots"
_MAX_PLOTTED_TABLES = 12


def write_report(folders: Sequence[Path], output_dir: Path) -> str:
    """Compare the runs under the folders, and return the tables as text."""
    tables = [Table.of(comparison) for comparison in compare(find_runs(folders))]
    texts = {"report.md": formats.markdown, "report.csv": formats.spreadsheet, "report.tex": formats.latex}
    for name in (*texts, PAGE):
        start = (
            (output_dir / name).read_bytes()[:200].decode(errors="replace") if (output_dir / name).is_file() else None
        )
        ours = start is None or formats.SIGNATURE in start or start.startswith(formats.CSV_START)
        require(ours, f"{output_dir / name} is not from an earlier report. Choose another --output_dir.")

    plotted = tables[:_MAX_PLOTTED_TABLES]
    if len(plotted) < len(tables):
        logger.warning(
            "Only the first %d of the %d tables have plots. Report on fewer folders.", len(plotted), len(tables)
        )
    with ProcessPoolExecutor(min(len(plotted), os.cpu_count() or 1)) as pool:
        plots = list(pool.map(partial(draw, formats=("png", "pdf")), plotted))
    files = {name: render(tables).encode() for name, render in texts.items()} | {PAGE: formats.page(tables, plots)}
    for number, own in enumerate(plots, 1):
        files |= {f"{_PLOTS}/{number}-{plot.name}.{kind}": data for plot in own for kind, data in plot.files.items()}
    write_together(output_dir, files)
    for path in (output_dir / _PLOTS).iterdir():
        if f"{_PLOTS}/{path.name}" not in files and re.fullmatch(r"\d+-[a-z_]+\.(png|pdf)", path.name):
            path.unlink()  # of an earlier report, on other runs
    return formats.terminal(tables)


def run_page(results: Mapping[str, Any]) -> tuple[bytes, list[Plot]]:
    """One run's page, and its plots."""
    tables = [Table.of(comparison) for comparison in compare([parse_run(results)])]
    plots = draw(tables[0], ["png"])
    return formats.page(tables, [plots]), plots
