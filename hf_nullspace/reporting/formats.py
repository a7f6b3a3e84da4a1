"""Tables as text, Markdown, CSV, LaTeX and HTML. In each, users' text stays text."""

import csv
import io
import re
import unicodedata
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Template

from hf_nullspace.reporting.comparison_tables import HEADINGS, Table
from hf_nullspace.reporting.plots import Plot
from hf_nullspace.reporting.runs import describe
from hf_nullspace.reporting.tables import format_table

SIGNATURE = "Made by hf-nullspace"
CSV_START = "protocol,method,settings,seeds,"
_LEGEND = "Accuracies are per cent: the mean ± the sample standard deviation over seeds."
_PUBLISHED = ("avg", "last", "acc", "bwt")

_LATEX_ROWS = 18
_LATEX = {
    **{sign: rf"\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after a line break they would be its arguments
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
}


def terminal(tables: Sequence[Table]) -> str:
    return "\n\n".join("\n".join([table.title, format_table(table.cells()), *table.notes()]) for table in tables)


def markdown(tables: Sequence[Table]) -> str:
    def text(cell: str) -> str:
        # An underscore within a word is no markup, and method names have them.
        return re.sub(r"[\\`*|<>\[\]$&~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(cell))

    parts = [f"<!-- {SIGNATURE} -->", _LEGEND]
    for table in tables:
        heading, *rows = ("| " + " | ".join(map(text, line)) + " |" for line in table.cells())
        rule = "|---|" + "--:|" * (len(table.cells()[0]) - 1)
        parts += [f"## {text(table.title)}", "\n".join([heading, rule, *rows]), *map(text, table.notes())]
    return "\n\n".join(parts) + "\n"


def spreadsheet(tables: Sequence[Table]) -> str:
    """One table of all protocols, at full precision."""

    def text(cell: str) -> str:
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell  # or it would run as a formula

    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    measured = [name for key in HEADINGS for name in (key, f"{key}_std")]
    writer.writerow([*CSV_START.split(",")[:-1], *measured, *(f"published_{key}" for key in _PUBLISHED)])
    for table in tables:
        for row in table.rows:
            names = map(text, (table.title, row.variant.method, describe(row.variant.swept)))
            figures = [value for key in HEADINGS for value in row.figures[key] or (None, None)]
            papers = [row.published and row.published.metrics.get(key) for key in _PUBLISHED]
            writer.writerow([*names, len(row.variant.runs), *figures, *papers])
    return output.getvalue()


def latex(tables: Sequence[Table]) -> str:
    """A whole document, which pdflatex compiles. A character that its fonts may lack is given by its code point."""

    def text(cell: str) -> str:
        signs = unicodedata.normalize("NFC", _one_line(cell))
        return "".join(
            _LATEX.get(c) or (c if " " <= c <= "~" or "À" <= c <= "ÿ" else f"(U+{ord(c):04X})") for c in signs
        )

    lines = [
        f"% {SIGNATURE}",
        r"\documentclass{article}",
        r"\usepackage[T1]{fontenc}",
        r"\usepackage{booktabs}",
    ]
    lines += [r"\usepackage[landscape,margin=15mm]{geometry}", r"\begin{document}", r"\small", text(_LEGEND), ""]
    for table in tables:
        heading, *rows = (" & ".join(map(text, line)) + r" \\" for line in table.cells())
        begin = rf"\begin{{tabular}}{{p{{6cm}}{'r' * (len(table.cells()[0]) - 1)}}}"
        lines.append(rf"\subsection*{{{text(table.title)}}}")
        for start in range(0, len(rows), _LATEX_ROWS):  # a longtable would need a second pass to line up
            body = [r"\toprule", heading, r"\midrule", *rows[start : start + _LATEX_ROWS], r"\bottomrule"]
            lines += [begin, *body, r"\end{tabular}\par\medskip\noindent"]
        lines += [*map(text, table.notes()), ""]
    return "\n".join([*lines, r"\end{document}", ""])


def page(tables: Sequence[Table], plots: Sequence[Sequence[Plot]]) -> bytes:
    """One file that loads nothing else. `plots` are those of the first tables."""
    template = Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"), autoescape=True)
    return template.render(
        tables=tables, plots=plots, signature=SIGNATURE, legend=_LEGEND, b64encode=b64encode
    ).encode()


def _one_line(text: str) -> str:
    return " ".join(text.split())
