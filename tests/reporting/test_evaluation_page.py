import shutil
from itertools import pairwise
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from hf_nullspace.classifier.report import tally
from hf_nullspace.reporting.evaluation_page import evaluation_page

HOSTILE = '<b>"{{ 7 * 7 }}"<i>'


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_shows_the_matrix_and_the_mistakes_in_a_browser_and_loads_nothing(command, model):
    command("classes", model, "--rename", "dog", HOSTILE)
    Path("one/dog").rename(f"one/{HOSTILE}")
    Path("one/cat/0.jpg").rename(f"one/{HOSTILE}/<i>.jpg")
    assert f"Worst confusions: {HOSTILE} as cat (1)." in command("evaluate", model, "one", "--report", "a/b.html").out
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(Path("a/b.html").resolve().as_uri())
        assert page.locator("#matrix td").all_text_contents() == ["6", "1", "", "5"]
        caption = page.locator("figcaption").inner_text()
        assert caption.startswith(f"{HOSTILE} taken for cat") and not page.locator("b, i").count()
        assert page.evaluate("[...document.images].map(i => i.naturalWidth)") == [40]
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert not errors and [url for url in requests if not url.startswith("data:")] == [page.url]


def test_a_report_replaces_only_an_earlier_report(command, model):
    Path("mine.html").write_text("mine")
    for name in ("mine.html", "one/cat/0.jpg"):
        command("evaluate", model, "one", "--report", name, status=2)
    assert Path("mine.html").read_text() == "mine"
    for _ in range(2):
        command("evaluate", model, "one", "--report", "page.html")
    assert "There are none." in Path("page.html").read_text()


def test_the_page_stays_small_with_many_classes():
    names = [f"class {index} " + "x" * 500 for index in range(5000)]
    result = tally(pairwise(names), [names]) | {"data": [], "unknown_images": None}
    page = evaluation_page(result, [])
    assert len(page) < 150_000 and "30 of 5,000 classes" in page
