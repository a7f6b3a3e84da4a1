"""Write the cards, the manual's tables and the README's plot from every `results.json` under `model_cards/`.

A table replaces what stands between `<!-- NAME -->` and `<!-- end -->` in a page.
"""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from hf_nullspace.recipe_files import load_recipe
from hf_nullspace.registry import method_info
from hf_nullspace.reporting.comparison_tables import HEADINGS
from hf_nullspace.reporting.published import paper_tables, published, run_following
from hf_nullspace.reporting.runs import Run, flat_settings, parse_run, spell
from hf_nullspace.reporting.tables import closing_table
from hf_nullspace.settings import load_yaml

ROOT = Path(__file__).parent.parent
CARDS = ROOT / "model_cards"
TOLERANCE = 1.5
"""A run within this many points of the published figure reproduces it."""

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


def paper_table(benchmark: str, settings: dict[str, Any], comparable: bool = True) -> str:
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
        papers = dict(zip(keys, map(float, figures), strict=False)) if comparable else {}
        name = run_following(RUNS, f"{benchmark}/{method}", changes)
        own = RUNS[name].metrics if name else {}
        if name is None:
            flags = "".join(f" --{key} {shlex.quote(spell(value))}" for key, value in changes.items())
            status = f"not run: `{benchmark}/{method}{flags}`"
        elif not papers:
            status = link("measured", name)
        else:
            key = "acc" if "acc" in keys else "last"
            close = abs((own[key] or 0) - papers[key]) <= TOLERANCE
            status = link("reproduced", name) if close else f"{link('differing', name)}: {NOTES[name]['reason']}"
        label = f"`{method}`" + (f", {changes['num_tasks']} tasks" if "num_tasks" in changes else "")
        rows.append([label, *map(own.get, keys), *map(papers.get, keys), status])
    filled = [column for column in zip(*rows, strict=True) if any(cell is not None for cell in column[1:])]
    return markdown(list(zip(*filled, strict=True)))


def own_runs() -> dict[str, Run]:
    return {name: RUNS[name] for name, note in NOTES.items() if "label" in note}


def own_table() -> str:
    rows: list[list[Any]] = [["", "Last", "Avg", "Training steps"]]
    rows.append(["Zero-shot", next(iter(own_runs().values())).zero_shot, None, 0])
    for name, run in own_runs().items():
        steps = sum(record["steps"] for record in run.history or ())
        rows.append([link(NOTES[name]["label"], name), run.metrics["last"], run.metrics["avg"], steps])
    return markdown(rows)


def card(name: str) -> str:
    results, run, note = RESULTS[name], RUNS[name], NOTES[name]
    machine, paper = results["environment"], published(run)
    versions = ", ".join(f"{library} {machine[library]}" for library in ("torch", "transformers"))
    figures = ", ".join(f"{HEADINGS[key]} {value:.2f}" for key, value in paper.metrics.items()) if paper else ""
    parts = [
        f"# `{name}`",
        f"{method_info(run.method).description}.",
        f"    {note['command']}",
        f"`data/cifar100` is a copy of `uoft-cs/cifar100` (Krizhevsky, 2009). The run had seed {run.config['seed']}"
        f" and {machine['threads']} thread of an {machine['cpu']}, with {versions}. Other work shared the machine, so"
        " its seconds are no benchmark.",
        f"```text\n{closing_table(results)}\n```",
        f"Published: {figures}." if paper else "",
        note.get("note", ""),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def texts() -> Iterator[tuple[Path, str]]:
    tables = {
        table["benchmark"]: paper_table(table["benchmark"], table.get("settings", {})) for table in paper_tables()
    }
    tables |= {"true pixels": paper_table("cifar100_superclass", {}, comparable=False), "cifar100_small": own_table()}
    for name in RESULTS:
        yield CARDS / name / "README.md", card(name)
    for page in sorted((ROOT / "docs").glob("*.md")):
        pattern = re.compile("<!-- ([\\w ]+) -->\n.*?<!-- end -->", re.DOTALL)
        yield (
            page,
            pattern.sub(lambda m: f"<!-- {m[1]} -->\n{tables[m[1]]}\n<!-- end -->", page.read_text(encoding="utf-8")),
        )


def plot() -> Figure:
    own = {NOTES[name]["label"].replace("`", ""): run.metrics["last"] or 0 for name, run in own_runs().items()}
    own = {"Zero-shot": next(iter(own_runs().values())).zero_shot or 0} | own
    figure = Figure((7.5, 2.2), layout="constrained")
    axes = figure.subplots()
    axes.plot([*own.values()], [*own], "o")
    for label, value in own.items():
        axes.annotate(f"{value:.1f}", (value, label), (7, 0), textcoords="offset points", va="center", size=9)
    axes.set_title("30 look-alike CIFAR-100 classes in 3 tasks, on SigLIP", size=10)
    axes.set_xlabel("Accuracy after the last task, %", size=9)
    axes.margins(0.1, 0.12)
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    for path, text in texts():
        path.write_text(text, encoding="utf-8")
    plot().savefig(ROOT / "docs/results.png", dpi=130)
