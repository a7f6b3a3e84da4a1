"""One file per method. `hf_nullspace.catalog` lists them."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from hf_nullspace.catalog import method_info
from hf_nullspace.errors import require
from hf_nullspace.methods.base import Method
from hf_nullspace.settings import build


def create_method(name: str, method_args: Mapping[str, Any] | None = None) -> Method:
    module, class_name = method_info(name).path.split(":")
    method_class = getattr(import_module(f"{__name__}.{module}"), class_name)
    return method_class(build(method_class.Config, method_args or {}, f"setting of {name}"))


def create_training_method(name: str, method_args: Mapping[str, Any] | None = None) -> Method:
    require(method_info(name).trains, f"{name} trains nothing, so it has no place in a training loop.")
    require(method_info(name).in_own_loop, f"{name} is more than a rule for steps. Use it through ContinualClassifier.")
    return create_method(name, method_args)
