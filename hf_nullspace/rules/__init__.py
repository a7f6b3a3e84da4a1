"""What happens to an optimiser's steps. A rule knows no class, head or backbone. `registry` lists them."""

from collections.abc import Mapping
from typing import Any

from hf_nullspace.errors import require
from hf_nullspace.registry import load_part, method_info
from hf_nullspace.rules.base import Rule
from hf_nullspace.settings import build


def rule_class(method: str) -> type[Rule]:
    return load_part(method_info(method).rule, "rules")


def create_rule(method: str, method_args: Mapping[str, Any] | None = None) -> Rule:
    kind = rule_class(method)
    rule = kind(build(kind.Config, method_args or {}, f"setting of {method}"))
    rule.name = method
    return rule


def rule_for_own_loop(method: str | Rule, method_args: Mapping[str, Any] | None = None) -> Rule:
    if isinstance(method, Rule):
        require(not method_args, "method_args go with a method's name, not with an object.")
        return method
    info = method_info(method)
    require(info.adapter != "none" or info.head != "text", f"{method} trains nothing, so it has no place in a loop.")
    require(info.in_own_loop, f"{method} is more than a rule for steps. Use it through ContinualClassifier.")
    return create_rule(method, method_args)
