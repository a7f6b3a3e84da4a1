"""Writes the table of defaults in docs/settings.md, from the typed settings and the methods' own values."""

import re
from pathlib import Path

from hf_nullspace.config import RunSettings, own_types
from hf_nullspace.experiment.plan import default_settings
from hf_nullspace.registry import DEFAULT_METHOD
from hf_nullspace.reporting.runs import flat_settings, spell

PAGE = Path(__file__).parent.parent / "docs/settings.md"
COLUMNS = {
    f"`{DEFAULT_METHOD}`, the default": RunSettings(),
    "`dmnsp` and its baselines": RunSettings(method="dmnsp"),
    "Conv nets": RunSettings("alexnet", method="finetune"),
}


def table() -> str:
    """The keys that the page describes under Model and Training, and the default method's own."""
    columns = [flat_settings(default_settings(run)) for run in COLUMNS.values()]
    described = "".join(re.findall(r"^## (?:Model|Training)\n.*?(?=^## )", PAGE.read_text("utf-8"), re.S | re.M))
    keys = [key for key in own_types() if key in columns[0] and f"`{key}`" in described]
    rows = [
        [f"`{key}`", *(f"`{spell(column[key])}`" if key in column else "" for column in columns)] for key in keys
    ] + [[f"`{key}`", f"`{spell(value)}`", "", ""] for key, value in columns[0].items() if "." in key]
    return "\n".join(f"| {' | '.join(row)} |" for row in [["Key", *COLUMNS], ["---"] * 4, *rows])


def page() -> str:
    marks = re.compile("(<!-- defaults: start -->\n).*?(<!-- defaults: end -->)", re.S)
    return marks.sub(lambda found: f"{found[1]}{table()}\n{found[2]}", PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
