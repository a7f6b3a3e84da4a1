"""Tables as text, Markdown, CSV, LaTeX and HTML. In each, users' text stays text."""

import csv
import io
import re
import unicodedata
from base64 import b64encode
from collections.abc import Mapping, Sequence
from html import escape

from hf_nullspace.reporting.figures import HEADINGS, Table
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
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 68rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem } .scroll { overflow-x: auto } img { display: block; max-width: 100%; margin: 1.5rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums } thead { border-bottom: 2px solid #444 }
th, td { padding: .3rem .7rem; text-align: right; white-space: nowrap } tbody tr { border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left }
"""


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


def page(tables: Sequence[Table], plots: Sequence[Mapping[str, bytes]]) -> str:
    """One file that loads nothing else. `plots` has PNGs by their descriptions, for the first tables."""
    parts = [
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="generator" content="{SIGNATURE}">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">',
        f"<title>{escape(tables[0].title if len(tables) == 1 else 'Runs compared')}</title><style>{_STYLE}</style>",
        f"<h1>Continual learning results</h1><p>{_LEGEND}</p>",
    ]
    for index, table in enumerate(tables):
        heading, *rows = ([escape(cell) for cell in line] for line in table.cells())
        body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
        parts.append(f'<h2>{escape(table.title)}</h2><div class="scroll"><table>')
        parts.append(f"<thead><tr><th>{'</th><th>'.join(heading)}</th></tr></thead><tbody>{body}</tbody></table></div>")
        parts += [f"<p>{escape(note)}</p>" for note in table.notes()]
        if index < len(plots):
            tasks = "".join(f"<li>{escape(', '.join(names))}</li>" for names in table.rows[0].variant.runs[0].tasks)
            parts.append(f'<details><summary>Classes by task</summary><ol start="0">{tasks}</ol></details>')
            for description, png in plots[index].items():
                parts.append(f'<img alt="{escape(description)}" src="data:image/png;base64,{b64encode(png).decode()}">')
    return "\n".join([*parts, "</html>\n"])


def _one_line(text: str) -> str:
    return " ".join(text.split())
