"""From a method's name and settings to its parts."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from hf_nullspace.backbones import backbone_class
from hf_nullspace.backbones.checkpoint import Checkpoint
from hf_nullspace.config import ModelSettings
from hf_nullspace.errors import require
from hf_nullspace.heads import head_class
from hf_nullspace.registry import HEADS, all_methods, register_method
from hf_nullspace.rules import create_rule, rule_class
from hf_nullspace.rules.base import Rule
from hf_nullspace.settings import coerce, field_types, take


def create_parts(method: str, head: str, method_args: Mapping[str, Any]) -> tuple[Rule, Any]:
    """The rule, and the head's config. `method_args` hold the settings of both."""
    head_config = head_class(head).Config
    types = field_types(rule_class(method).Config) | field_types(head_config)
    values = coerce(method_args, types, f"setting of {method}")
    config: Any = take(head_config, values)
    return create_rule(method, values), config


def all_method_args(method: str, head: str, method_args: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults filled in."""
    rule, head_config = create_parts(method, head, method_args)
    return asdict(rule.config) | asdict(head_config)


def name_of(rule: Rule) -> str:
    """The method of a rule object. A class that has none is registered under its own name."""
    kind = type(rule)
    if rule.name:
        return rule.name
    named = (name for name, method in all_methods().items() if method.adapter != "none" and rule_class(name) is kind)
    return next(named, None) or register_method(kind.__name__, kind).name


def require_fitting_base(method: str, checkpoint: Checkpoint, model: ModelSettings, others: Mapping[str, Any]) -> None:
    """`others` are the method's settings and the run's."""
    require(
        checkpoint.has_text or not HEADS[model.head].needs_text,
        f"{method} scores classes by their names, and {checkpoint.name_or_path} has no text tower. "
        "Set head to gaussian, or use a CLIP or SigLIP checkpoint.",
    )
    backbone_class(checkpoint).require_fitting(checkpoint, asdict(model) | dict(others))
