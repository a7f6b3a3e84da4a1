"""Settings as people type them, turned into values of the types and ranges that dataclass fields declare."""

import math
import re
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import chain
from typing import Annotated, Any, get_type_hints

import yaml
from annotated_types import Ge, Gt, Le, Lt

from hf_nullspace.errors import UsageError, first_line, unknown

Count = Annotated[int, Ge(1)]
Whole = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Share = Annotated[float, Gt(0), Le(1)]
Fraction = Annotated[float, Ge(0), Lt(1)]
Probability = Annotated[float, Ge(0), Le(1)]

_MAX_VALUES = 2**20
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


@dataclass(frozen=True)
class NoSettings:
    pass


class _Loader(yaml.SafeLoader):
    """YAML with JSON's idea of a number: `1e-3` is one, while `007`, `1:30`, `no` and dates stay text."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Aliases let a short file stand for billions of values, or contain itself."""
        is_alias = self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        if not is_alias:
            parts = node.value if node.id == "sequence" else chain(*node.value) if node.id == "mapping" else []
            node.size = 1 + sum(part.size for part in parts)
        if getattr(node, "size", math.inf) > _MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"it has over {_MAX_VALUES:,} values", problem_mark=node.start_mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark)
            seen.add(key.value)
        return mapping


class _Dumper(yaml.SafeDumper):
    """Quotes all text that stock YAML or `_Loader` would read as something else."""


for _tag, _pattern in {
    "null": r"null|Null|NULL|~|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"-?(0|[1-9][0-9]*)",
    "float": r"-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
}.items():
    for _yaml_class in (_Loader, _Dumper):
        _yaml_class.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def load_yaml(source: str | bytes) -> Any:
    try:
        return yaml.load(source, _Loader)
    except (RecursionError, ValueError, LookupError, AttributeError) as error:  # as from `!!int x` or `!!bool x`
        raise yaml.YAMLError(first_line(error)) from error


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)


def field_types(dataclass_type: Any) -> dict[str, Any]:
    hints = get_type_hints(dataclass_type, include_extras=True)
    return {field.name: hints[field.name] for field in fields(dataclass_type) if field.init}


def coerce(values: Mapping[str, Any], types: Mapping[str, Any], kind: str = "setting") -> dict[str, Any]:
    """Give each value the type of its key. Text, as flags bring it, may spell a number, a list, a mapping or null."""
    for key in values:
        if key not in types:
            raise unknown(kind, str(key), types)
    return {key: _coerce(key, value, types[key]) for key, value in values.items()}


def build[T](dataclass_type: type[T], values: Mapping[str, Any], kind: str = "setting") -> T:
    return dataclass_type(**coerce(values, field_types(dataclass_type), kind))


def take[T](dataclass_type: type[T], values: dict[str, Any]) -> T:
    """Build a dataclass from the keys of `values` that are its fields, and remove those keys."""
    return dataclass_type(**{key: values.pop(key) for key in field_types(dataclass_type) if key in values})


def _coerce(key: str, value: Any, annotation: Any) -> Any:
    # Imported here because `hf-nullspace list` reads recipes and must start at once.
    from pydantic import ConfigDict, TypeAdapter, ValidationError

    config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, arbitrary_types_allowed=True)
    adapter = TypeAdapter(annotation, config=config)
    readings = [value]
    if isinstance(value, str):
        if value in ("null", "None"):
            readings.insert(0, None)
        for text in (value, f"[{value}]"):  # `3,4` and `vision` are lists where a list is wanted
            with suppress(yaml.YAMLError):
                readings.append(load_yaml(text))
    for reading in readings:
        try:
            result = adapter.validate_python(reading)
        except ValidationError as error:
            for kind, bound in error.errors()[0].get("ctx", {}).items():
                if kind in _BOUNDS:
                    per_cent = kind[0] == "l" and bound == 1 and 1 < float(reading) < 100
                    hint = f"; for {reading}% write {float(reading) / 100:g}" if per_cent else ""
                    raise UsageError(f"{key}={reading} must be {_BOUNDS[kind]} {bound:.10g}{hint}.") from error
        else:
            if not isinstance(reading, bool) or isinstance(result, bool):  # a bare `--seed` does not mean 1
                return result
    spelt = annotation.__name__ if isinstance(annotation, type) else re.sub(r"(\w+\.)+", "", str(annotation))
    expected = re.sub(r"Annotated\[([^,]*),[^]]*]", r"\1", spelt)
    raise UsageError(f"{key}={value!r} is not valid; expected {expected}.")
