"""Recipe files: finding them, following `extends`, and laying flags over them."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from hf_nullspace.errors import UsageError, require, unknown
from hf_nullspace.files import shipped
from hf_nullspace.settings import load_yaml

_MAX_BYTES, _MAX_FILES = 2**20, 64
_FOR_OTHER_TOOLS = ("accelerate", "wandb")

# When the key on the left changes, the keys on the right no longer describe it.
_TIED = {
    "model_name_or_path": ("model_revision",),
    "dataset_name": ("dataset_revision", "expected_classes", "expected_train_images", "expected_test_images"),
    "method": ("method_args", "adapter", "head", "head_depth", "adapter_max_rank"),
}
_LAYOUT = ("image_column", "label_column", "name_column", "train_split", "test_split")


@dataclass
class Recipe:
    name: str
    values: dict[str, Any] = field(default_factory=dict)
    hints: dict[str, Any] = field(default_factory=dict)
    """Column and split names given for a dataset that was then replaced. They hold if the new one has them."""

    def override(self, values: Mapping[str, Any]) -> None:
        """Lay `values` over the recipe. `method_args` merge key by key, and may be spelt `method_args.KEY`."""
        for key, tied in _TIED.items():
            if key in values and values[key] != self.values.get(key, values[key]):
                for name in tied:
                    self.values.pop(name, None)
                if key == "dataset_name":
                    self.hints |= {name: self.values.pop(name) for name in _LAYOUT if name in self.values}

        for key, value in values.items():
            require(isinstance(key, str), f"The setting {key!r} has a name that is not text.")
            if key.startswith("method_args."):
                key, value = "method_args", {key.removeprefix("method_args."): value}
            if key == "method_args":
                value = _parse(value, key) if isinstance(value, str) else value
                require(isinstance(value, dict | None), f"method_args={value!r} must be a mapping of settings.")
                value = self.values.get(key, {}) | (value or {})
            self.values[key] = value


def load_recipe(name_or_path: str, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a YAML file or a shipped recipe, with all that it extends."""
    path = find_recipe(name_or_path, Path())
    recipe = Recipe(recipe_name(path))
    for layer in _layers(path, (), count(1)):
        recipe.override(layer)
    recipe.override(overrides or {})
    recipe.values.pop("description", None)
    return recipe


def shipped_recipes(sweeps: bool = False) -> dict[str, Path]:
    """Recipes, or sweep files, by name. A file whose name starts with `_` is only there to be extended."""
    paths = sorted(path for path in shipped("recipes").rglob("*.yaml") if not path.name.startswith("_"))
    names = {recipe_name(path): path for path in paths if path.parent.name not in _FOR_OTHER_TOOLS}
    return {name: path for name, path in names.items() if name.startswith("sweeps/") == sweeps}


def recipe_name(path: Path) -> str:
    root, path = shipped("recipes").resolve(), path.resolve()
    return path.relative_to(root).with_suffix("").as_posix() if path.is_relative_to(root) else path.stem


def describe_recipes(sweeps: bool = False) -> list[dict[str, str]]:
    paths = shipped_recipes(sweeps)
    return [{"name": name, "description": read_recipe_file(path)["description"]} for name, path in paths.items()]


def find_recipe(name: str, beside: Path) -> Path:
    root = shipped("recipes")
    for path in (beside / os.path.expanduser(name), root / f"{name}.yaml", root / name):  # noqa: PTH111
        if os.path.isfile(path):  # noqa: PTH113 (pathlib raises for an unknown user or too long a name)
            return path
    require(not name.endswith((".yaml", ".yml")), f"The recipe file {beside / name} does not exist.")
    raise unknown("recipe", name, shipped_recipes() | shipped_recipes(sweeps=True))


def _layers(path: Path, children: tuple[Path, ...], files: Iterator[int]) -> list[dict[str, Any]]:
    """The contents of a recipe's ancestors and then its own, in the order in which they apply."""
    require(path.resolve() not in children, f"The recipe {path} extends itself.")
    require(next(files) <= _MAX_FILES, f"The recipe extends more than {_MAX_FILES} files.")
    values = read_recipe_file(path)
    require("runs" not in values, f"{path} is a sweep file, not a recipe. Give it to `hf-nullspace sweep`.")
    parents = values.pop("extends", None) or []
    lineage = (*children, path.resolve())
    names = parents if isinstance(parents, list) else [parents]
    paths = (find_recipe(str(name), path.parent) for name in names)
    return [*(layer for parent in paths for layer in _layers(parent, lineage, files)), values]


def read_recipe_file(path: Path) -> dict[str, Any]:
    require(path.stat().st_size <= _MAX_BYTES, f"{path} is over 1 MiB, which is too large for a recipe.")
    values = _parse(path.read_bytes(), f"The recipe {path}")
    require(isinstance(values, dict), f"The recipe {path} must hold lines of the form `key: value`.")
    return values


def _parse(source: str | bytes, what: str) -> Any:
    try:
        return load_yaml(source)
    except yaml.YAMLError as error:
        # Text that was copied from a web page. The parser points at a later line, where nothing looks wrong.
        unseen = "\xa0".encode() in (source.encode(errors="replace") if isinstance(source, str) else source)
        hint = "\nIt has no-break spaces, which YAML does not take for spaces." if unseen else ""
        raise UsageError(f"{what} is not valid YAML: {error}{hint}") from error
