import csv
import json
import re
import shutil
import subprocess
from copy import deepcopy

import pytest
from playwright.sync_api import sync_playwright

from hf_nullspace.cli import main
from hf_nullspace.metrics import summarize
from hf_nullspace.reporting.comparison_tables import Table
from hf_nullspace.reporting.runs import compare, find_runs, parse_run
from hf_nullspace.reporting.tables import closing_table
from tests.support import ROOT, python

HOSTILE = ["=1+1", "<b>x</b>", "a|b", "50%_off", "$x$", "{0}", "Ünï 猫 \\ ~^#&"]
MATRIX = [[90, 64, None], [92, 80, 56], [81, 70, 86]]


def write_run(folder, method="dmnsp", shift=0, rows=3, **config):
    """The worked matrix of the metrics' tests, plus a constant."""
    matrix, sizes = [[value and value + shift for value in row] for row in MATRIX[:rows]], [200, 100, 100]
    config = {"dataset_name": "a/data", "model_name_or_path": "a/clip", "seed": 0, "method_args": {}} | config
    content = {
        "format_version": 1,
        "method": method,
        "config": config | {"method": method, "output_dir": str(folder)},
        "tasks": config.pop("tasks", [HOSTILE[:3], HOSTILE[3:5], HOSTILE[5:]]),
        "test_sizes": sizes,
        "accuracy_matrix": matrix,
        "initial_accuracy": [70, 60, 50],
        "metrics": summarize(matrix, sizes, [70, 60, 50]),
        "zero_shot": 55.0,
        "residuals": [None, *[{"a": 0.1, "b": 0.2 + shift / 100}] * (rows - 1)],
        "seconds": {"total": 60 + shift},
        "stored_images": 0,
        "state_bytes": 1000,
        "peak_memory_bytes": 10**9,
        "world_size": 1,
    }
    folder.mkdir(parents=True)
    (folder / "results.json").write_text(json.dumps(content))
    return content


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for seed, shift in enumerate([0, 1, 5]):
        write_run(root / f"plain{seed}", "gpcns", shift, seed=seed, dataset_name="=cmd|<i>")
    for n, text in enumerate(HOSTILE):
        write_run(root / f"text{n}", shift=n, prompt=text, dataset_name="=cmd|<i>")
    process = python("-X", "importtime", "-m", "hf_nullspace", "report", root)
    (root / "stdout").write_text(process.stdout)
    assert not re.search(r"\| +(torch|transformers|datasets)\b", process.stderr)
    return root


def test_the_mean_and_the_sample_deviation_are_in_every_format(report):
    # Last is 79.5, 80.5 and 84.5: a mean of 81.5, and a deviation of √7.
    assert all("81.50 ± 2.65" in (report / name).read_text() for name in ("stdout", "report.md", "report.html"))
    assert r"81.50 $\pm$ 2.65" in (report / "report.tex").read_text()
    row = list(csv.DictReader((report / "report.csv").open(encoding="utf-8")))[-1]
    assert (row["method"], row["seeds"], float(row["last"])) == ("gpcns", "3", 81.5)
    assert float(row["last_std"]) == pytest.approx(7**0.5) and not row["published_last"]


def test_every_plot_is_a_png_and_a_pdf(report):
    names = ["curves", "matrix", "first_and_last", "residuals", "sweep", "cost"]
    starts = {path.name: path.read_bytes()[1:4] for path in (report / "report_plots").iterdir()}
    assert starts == {f"1-{name}.{kind}": kind.upper().encode() for name in names for kind in ("png", "pdf")}


def test_text_stays_text_in_markdown_and_csv(report):
    lines = [line for line in (report / "report.md").read_text().splitlines() if line.startswith("|")]
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in lines}) == 1
    assert r"prompt=\<b\>x\</b\>" in "".join(lines) and r"prompt=\$x\$" in "".join(lines)
    rows = list(csv.DictReader((report / "report.csv").open(encoding="utf-8")))
    assert {row["settings"] for row in rows} == {"", *(f"prompt={text}" for text in HOSTILE)}
    assert rows[0]["protocol"].startswith("'=cmd")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(report, tmp_path):
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", report / "report.tex"]
    process = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    assert process.returncode == 0, process.stdout[-2000:]
    assert (tmp_path / "report.pdf").stat().st_size and r"50\%\_off" in (report / "report.tex").read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_shows_its_table_and_plots_in_a_browser_and_loads_nothing(report):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto((report / "report.html").as_uri())
        labels = page.locator("tbody td:first-child").all_text_contents()
        assert set(labels) == {"gpcns", *(f"dmnsp (prompt={text})" for text in HOSTILE)}
        assert page.locator("li").all_text_contents()[0] == ", ".join(HOSTILE[:3]) and not page.locator("b, i").count()
        assert [width > 500 for width in page.evaluate("[...document.images].map(i => i.naturalWidth)")] == [True] * 6
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert not errors and [url for url in requests if not url.startswith("data:")] == [page.url]


@pytest.mark.parametrize(
    ("change", "tables", "rows"),
    [
        ({"run_name": "x", "logging_steps": 3}, 1, 1),
        ({"learning_rate": 0.1}, 1, 2),
        ({"method_args": {"zeta": 1}}, 1, 2),
        ({"model_name_or_path": "b/clip"}, 2, 2),
        ({"model_revision": "abc"}, 2, 2),
        ({"class_order": 7}, 2, 2),
        ({"tasks": [["a"], ["b"], ["c"]]}, 2, 2),
        ({"validation_per_class": 5}, 2, 2),
    ],
)
def test_only_seeds_are_averaged(change, tables, rows, tmp_path):
    write_run(tmp_path / "a"), write_run(tmp_path / "b", seed=1, **change)
    comparisons = compare(find_runs([tmp_path]))
    assert len({comparison.title for comparison in comparisons}) == tables
    assert len({(c.title, variant.label) for c in comparisons for variant in c.variants}) == rows


def test_what_is_left_out_is_named(tmp_path, capsys):
    content = write_run(tmp_path / "a")
    write_run(tmp_path / "again"), write_run(tmp_path / "half", seed=1, rows=2)
    newer = deepcopy(content) | {"format_version": 2}
    for name, text in {"cut": json.dumps(content)[:99], "foreign": '{"loss": 1}', "newer": json.dumps(newer)}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "results.json").write_text(text)
    assert main(["report", str(tmp_path), str(tmp_path / "a"), "--output_dir", str(tmp_path / "out")]) == 0
    output = capsys.readouterr()
    assert re.findall(r"Left out \S+/(\w+)/results", output.err) == ["again", "cut", "foreign", "half", "newer"]
    assert re.search(r"dmnsp +1 +85.83 +79.50 +10.50 +-9.50 +5.00", output.out)


def test_a_users_own_report_and_an_empty_folder_are_refused(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2 and "no finished run" in capsys.readouterr().err
    write_run(tmp_path / "a")
    (tmp_path / "report.tex").write_text("my paper")
    assert main(["report", str(tmp_path)]) == 2 and "not from an earlier report" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "report.tex"]


def test_a_second_report_replaces_the_first(report, tmp_path):
    copy = shutil.copytree(report, tmp_path / "copy")
    assert main(["report", str(copy / "plain0"), "--output_dir", str(copy)]) == 0
    assert "±" not in (copy / "report.md").read_text().partition("##")[2] and not list(copy.glob("*/1-sweep.*"))


@pytest.mark.parametrize(("zero_shot", "warns"), [(60.0, True), (50.0, False), (None, False)])
def test_a_run_that_ends_below_its_zero_shot_accuracy_is_told_so(zero_shot, warns):
    results = json.loads((ROOT / "model_cards/signs/frozen_head/results.json").read_text())
    results |= {"zero_shot": zero_shot, "metrics": results["metrics"] | {"last": 50.0}}
    (comparison,) = compare([parse_run(results)])
    for text in (closing_table(results), " ".join(Table.of(comparison).notes())):
        assert ("below its own zero-shot accuracy: 50.00%, compared with 60.00%" in text) == ("below" in text) == warns
