"""The part of a model card that is its owner's: all text outside the marks, and any front matter that they added."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

METRIC_NAME = "Accuracy, measured by hf-nullspace"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_MARKED = re.compile(r"^<!-- hf-nullspace: begin.*?^<!-- hf-nullspace: end -->", re.DOTALL | re.MULTILINE)
# The paragraphs of a card without marks, as version 0.1 wrote it.
_UNMARKED = re.compile(
    r"^# An image classifier of \d+ classes, learned task by task$"
    r"|^.* It was made with hf-nullspace, by the method `.*\n.*"
    r"|^(## Accuracy\n\n)?```text\n(base model: |None was measured|[\d.]+% on )(?s:.*?)^```$"
    r"|^(## Use\n\n)?```python\nfrom hf_nullspace import .*\n\n.*\nprint\(classifier.predict\(\[.photo.jpg.*\n```$"
    r"|^`classifier.learn\(folder\)` adds the classes.*\n.*"
    r"|^(## Limits\n\n)?Every image gets one of the classes above.*\n.*",
    re.MULTILINE,
)
_OWN_VALUES = {"library_name": ("peft", "transformers"), "pipeline_tag": ("image-classification",)}
_LISTS = ("tags", "model-index")


@dataclass(frozen=True)
class Notes:
    metadata: dict[str, Any] = field(default_factory=dict)
    above: str = ""
    below: str = ""

    @classmethod
    def of(cls, card: str) -> Notes:
        metadata, text = _split(card)
        if marked := _MARKED.search(text):
            generated, above, below = marked[0], text[: marked.start()], text[marked.end() :]
        else:
            generated, above = "".join(match[0] for match in _UNMARKED.finditer(text)), ""
            below = re.sub(r"\n{3,}", "\n\n", _UNMARKED.sub("", text)) if generated else text
            if generated:
                metadata.pop("model-index", None)
        return cls(_added(metadata, generated) if generated else metadata, above.strip("\n"), below.strip("\n"))

    def __bool__(self) -> bool:
        return bool(self.metadata or self.above or self.below)

    @property
    def digest(self) -> str:
        return hashlib.sha256(yaml.safe_dump([self.metadata, self.above, self.below]).encode()).hexdigest()[:16]

    def around(self, generated_card: bytes) -> bytes:
        """The generated card, with these notes in it."""
        own, text = _split(generated_card.decode())
        lists = {key: [*own[key], *_listed(self.metadata.get(key))] for key in _LISTS if key in own}
        front = yaml.safe_dump(own | self.metadata | lists, sort_keys=False, allow_unicode=True)
        parts = [f"---\n{front}---", self.above, text.strip("\n"), self.below]
        return ("\n\n".join(filter(None, parts)) + "\n").encode(errors="surrogateescape")

    def joined(self, other: Notes) -> Notes | None:
        """Notes that have all of both, or None if they disagree."""
        pairs = [sorted(texts, key=len) for texts in ((self.above, other.above), (self.below, other.below))]
        metadata = self.metadata | other.metadata
        agree = metadata == other.metadata | self.metadata and all(short in long for short, long in pairs)
        return Notes(metadata, *(long for _, long in pairs)) if agree else None


def _split(card: str) -> tuple[dict[str, Any], str]:
    """Front matter that is not a YAML mapping stays as text, so that a slip in it loses nothing and stops no save."""
    match = _FRONT_MATTER.match(card)
    try:
        metadata = match and yaml.safe_load(match[1])
    except yaml.YAMLError, ValueError:
        return {}, card
    return (metadata, card[match.end() :]) if match and isinstance(metadata, dict) else ({}, card)


def _added(metadata: dict[str, Any], generated: str) -> dict[str, Any]:
    """The front matter, less what was generated along with this text."""
    added = {key: value for key, value in metadata.items() if value not in _OWN_VALUES.get(key, ())}
    if f"base model: {json.dumps(str(added.get('base_model')))}" in generated:
        added |= {"base_model": None, "base_model_relation": None}
    tags = ["hf-nullspace", "continual-learning", *re.findall("by the method `(.+?)`", generated)]
    if (name := added.get("model_name")) in tags or f"from_pretrained({json.dumps(str(name))})" in generated:
        added["model_name"] = None
    added["tags"] = [tag for tag in _listed(added.get("tags")) if tag not in tags]
    models = [
        model | {"results": [result for result in _listed(model.get("results")) if METRIC_NAME not in str(result)]}
        for model in _listed(added.get("model-index"))
        if isinstance(model, dict)
    ]
    added["model-index"] = [model for model in models if model["results"]]
    return {key: value for key, value in added.items() if value not in (None, [])}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
