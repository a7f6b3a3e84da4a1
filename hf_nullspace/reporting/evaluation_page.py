"""The page of `evaluate --report`: one file, of bounded size, that loads nothing else."""

from base64 import b64encode
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined

from hf_nullspace.reporting.tables import printable

SIGNATURE = "hf-nullspace evaluate"
MAX_MISTAKES, THUMBNAIL_SIDE = 200, 160
_MAX_MATRIX, _MAX_CLASSES, _MAX_CONFUSIONS, _MAX_TEXT = 30, 200, 10, 200


class Mistake(NamedTuple):
    image: str
    label: str
    taken_for: str
    score: float
    unknown: bool
    jpeg: bytes


def evaluation_page(result: Mapping[str, Any], mistakes: Sequence[Mistake]) -> str:
    """`result` is what `evaluate` returns."""
    counts = {(c["class"], c["taken_for"]): c["images"] for c in result["confusions"]}
    involved: Counter[str] = Counter()
    for pair, count in counts.items():
        involved.update(dict.fromkeys(pair, count))
    names = list(dict.fromkeys([*result["per_class"], *involved]))
    shown = set(sorted(names, key=lambda name: -involved[name])[:_MAX_MATRIX])

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"text": _text, "base64": lambda content: b64encode(content).decode()}
    return environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8")).render(
        signature=SIGNATURE,
        result=result,
        num_classes=len(names),
        num_wrong=sum(counts.values()),
        matrix=[name for name in names if name in shown],
        counts=counts | {(name, name): right for name, (right, _) in result["counts"].items()},
        confusions=result["confusions"][:_MAX_CONFUSIONS],
        classes=sorted(result["per_class"].items(), key=lambda item: item[1])[:_MAX_CLASSES],
        mistakes=mistakes,
    )


def _text(value: str) -> str:
    return printable(value if len(value) <= _MAX_TEXT else f"{value[: _MAX_TEXT // 2]}…{value[-_MAX_TEXT // 2 :]}")
