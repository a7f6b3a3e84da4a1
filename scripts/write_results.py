"""Write the cards, the manual's tables and the README's plot from every `results.json` under `model_cards/`.

A table replaces what stands between `<!-- NAME -->` and `<!-- end -->` in a page.
"""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from hf_nullspace.recipe_files import load_recipe
from hf_nullspace.registry import method_info
from hf_nullspace.reporting.comparison_tables import HEADINGS
from hf_nullspace.reporting.published import paper_tables, published, run_following
from hf_nullspace.reporting.runs import flat_settings, parse_run
from hf_nullspace.reporting.tables import closing_table
from hf_nullspace.settings import load_yaml

ROOT = Path(__file__).parent.parent
CARDS = ROOT / "model_cards"
TOLERANCE = 1.5
"""A run within this many points of the published figure reproduces it."""
OWN_BENCHMARKS = {
    "signs": "Signs",
    "birds": "Birds",
    "four_domains": "Four domains",
    "signs_in_20": "Signs in 20 tasks",
}
PLOTTED = {
    "signs/nullspace_lora": "Null-space LoRA, the default",
    "signs/frozen_head": "Its head, with no training",
    "signs/dmnsp": "DMNSP, with that head",
    "signs/finetune": "Fine-tuning, with that head",
}

RESULTS = {
    path.parent.relative_to(CARDS).as_posix(): json.loads(path.read_bytes())
    for path in sorted(CARDS.rglob("results.json"))
}
RUNS = {name: parse_run(content) for name, content in RESULTS.items()}
NOTES = load_yaml((CARDS / "runs.yaml").read_bytes())


def markdown(rows: Sequence[Sequence[Any]]) -> str:
    cells = [["" if v is None else f"{v:z.2f}" if isinstance(v, float) else str(v) for v in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [cells[0], ["---"] * len(cells[0]), *cells[1:]])


def link(text: str, name: str) -> str:
    return f"[{text}](../model_cards/{name}/README.md)"


def paper_table(benchmark: str, settings: dict[str, Any]) -> str:
    """A paper's main rows, which differ from the recipes in no setting of a method."""
    tables = [table for table in paper_tables() if table["benchmark"] == benchmark]
    keys = tables[0]["metrics"]
    headings = [HEADINGS[key] for key in keys]
    rows: list[list[Any]] = [["Method", *headings, *(f"Published {h}" for h in headings), "Status"]]
    for method, changes, *figures in (row for table in tables for row in table["rows"]):
        recipe = flat_settings(load_recipe(f"{benchmark}/{method}").values)
        changes = {key: value for key, value in (settings | changes).items() if recipe.get(key) != value}
        if any(key.startswith("method_args") for key in changes):
            continue
        papers = dict(zip(keys, map(float, figures), strict=False))
        name = run_following(RUNS, f"{benchmark}/{method}", changes)
        own = RUNS[name].metrics if name else {}
        if name is None:
            status = None
        else:
            key = "acc" if "acc" in keys else "last"
            close = abs((own[key] or 0) - papers[key]) <= TOLERANCE
            status = link("reproduced", name) if close else f"{link('differing', name)}: {NOTES[name]['reason']}"
        label = f"`{method}`" + (f", {changes['num_tasks']} tasks" if "num_tasks" in changes else "")
        rows.append([label, *map(own.get, keys), *map(papers.get, keys), status])
    filled = [column for column in zip(*rows, strict=True) if any(cell is not None for cell in column[1:])]
    return markdown(list(zip(*filled, strict=True)))


def own_table(table: str) -> str:
    """Last, with a row for each label and a column for each benchmark. Runs that share both are averaged."""
    cells: dict[str, dict[str, list[str]]] = {}
    for name, note in NOTES.items():
        if label := note.get(table):
            cells.setdefault(label, {}).setdefault(name.partition("/")[0], []).append(name)

    def cell(names: list[str]) -> str:
        lasts = [RUNS[name].metrics["last"] or 0 for name in names]
        each = ", ".join(link(f"{last:.1f}", name) for name, last in zip(names, lasts, strict=True))
        return f"{fmean(lasts):.1f} ({each})" if len(names) > 1 else each or "not measured"

    columns = [column for column in OWN_BENCHMARKS if any(column in row for row in cells.values())]
    rows = [[label, *(cell(row.get(column, [])) for column in columns)] for label, row in cells.items()]
    return markdown([["", *map(OWN_BENCHMARKS.get, columns)], *rows])


def card(name: str) -> str:
    results, run, note = RESULTS[name], RUNS[name], NOTES[name]
    machine, paper = results["environment"], published(run)
    versions = ", ".join(f"{library} {machine[library]}" for library in ("torch", "transformers"))
    figures = ", ".join(f"{HEADINGS[key]} {value:.2f}" for key, value in paper.metrics.items()) if paper else ""
    threads = "one thread" if machine["threads"] == 1 else f"{machine['threads']} threads"
    is_local = run.config["dataset_name"].startswith("data/")
    parts = [
        f"# `{name}`",
        f"{method_info(run.method).description}.",
        f"    {note['command']}",
        f"The run had seed {run.config['seed']} and {threads} of an {machine['cpu']}, with {versions}. Its seconds are"
        " no benchmark." + (" [The data](../../../docs/results.md#data) is a local copy." if is_local else ""),
        f"```text\n{closing_table(results)}\n```",
        f"Published: {figures}." if paper else "",
        note.get("note", ""),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def texts() -> Iterator[tuple[Path, str]]:
    tables = {
        table["benchmark"]: paper_table(table["benchmark"], table.get("settings", {})) for table in paper_tables()
    }
    tables |= {table: own_table(table) for table in ("rivals", "parts")}
    for name in RESULTS:
        yield CARDS / name / "README.md", card(name)
    for page in sorted((ROOT / "docs").glob("*.md")):
        pattern = re.compile("<!-- ([\\w ]+) -->\n.*?<!-- end -->", re.DOTALL)
        yield (
            page,
            pattern.sub(lambda m: f"<!-- {m[1]} -->\n{tables[m[1]]}\n<!-- end -->", page.read_text(encoding="utf-8")),
        )


def plot() -> Figure:
    figure = Figure((7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    for (name, label), marker in zip(PLOTTED.items(), "os^v", strict=True):
        results = RESULTS[name]
        classes = list(accumulate(map(len, results["tasks"])))
        rows = enumerate(results["accuracy_matrix"], 1)
        accuracies = [fmean(row[:count], results["test_sizes"][:count]) for count, row in rows]
        axes.plot(classes, accuracies, marker=marker, label=f"{label}: {accuracies[-1]:.1f}")
    axes.set_title("Traffic signs in five tasks, on DINOv2-small, with no old image kept", size=10)
    axes.set_xlabel("Classes learned", size=9)
    axes.set_ylabel("Accuracy on all of them, %", size=9)
    axes.set_xticks(classes)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=9, frameon=False)
    axes.grid(axis="y", alpha=0.3)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    for path, text in texts():
        path.write_text(text, encoding="utf-8")
    plot().savefig(ROOT / "docs/results.png", dpi=130)
