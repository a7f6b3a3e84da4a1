"""One file per method. `hf_nullspace.catalog` lists them."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from hf_nullspace.catalog import method_info
from hf_nullspace.errors import require
from hf_nullspace.methods.base import Method
from hf_nullspace.settings import build


def method_class(name: str) -> type[Method]:
    module, class_name = method_info(name).path.split(":")
    return getattr(import_module(f"{__name__}.{module}"), class_name)


def create_method(name: str, method_args: Mapping[str, Any] | None = None) -> Method:
    kind = method_class(name)
    return kind(build(kind.Config, method_args or {}, f"setting of {name}"))


def create_training_method(name: str, method_args: Mapping[str, Any] | None = None) -> Method:
    require(method_info(name).trains, f"{name} trains nothing, so it has no place in a training loop.")
    require(method_info(name).in_own_loop, f"{name} is more than a rule for steps. Use it through ContinualClassifier.")
    return create_method(name, method_args)
