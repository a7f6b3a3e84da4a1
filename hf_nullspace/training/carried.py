"""A method's memory goes where its model goes: with the object, into the folders that it is saved to, and back.

It is kept on the bare model, which outlives merging and each new adapter. A saved config file is marked, so that only
a model that has a memory is searched for one, and one that has lost it is refused.
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from pathlib import Path
from typing import Any

from accelerate.utils import extract_model_from_parallel
from peft import PeftModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn
from transformers.integrations import PeftAdapterMixin
from transformers.utils import cached_file

from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.files import json_bytes, write_together
from hf_nullspace.rules.base import Memory, Rule
from hf_nullspace.runtime.distributed import rank

FILE = "nullspace_memory.safetensors"
_MARK, _ATTRIBUTE = "has_nullspace_memory", "_nullspace_memory"
_WAYS_OUT = "Give memory= the folder or Hub id that has it, or memory=False to give up protecting its earlier tasks."

Origin = bool | str | os.PathLike[str]
"""True for a model's own memory, False for none, or the folder or Hub id of one."""


@dataclass(frozen=True)
class Carried:
    method: str
    state: Memory

    @classmethod
    def of(cls, rule: Rule, state: Memory | None = None) -> Carried:
        return cls(rule.name or type(rule).__name__, state or rule.state_dict())

    def read(self) -> Carried:
        return self


@dataclass(frozen=True)
class _Saved:
    """It is read only when it is needed: a model that is loaded to predict downloads no memory."""

    source: str
    options: dict[str, Any] = field(default_factory=dict)

    def read(self) -> Carried:
        try:
            with safe_open(str(cached_file(self.source, FILE, **self.options)), "pt") as file:
                # Copies, since the file may be written again.
                return Carried(file.metadata()["method"], {key: file.get_tensor(key).clone() for key in file.keys()})  # noqa: SIM118
        except (OSError, SafetensorError, KeyError, TypeError) as error:
            raise UsageError(f"Cannot read {FILE} in {self.source}: {first_line(error)} {_WAYS_OUT}") from error


def recall(model: nn.Module, rule: Rule, origin: Origin) -> None:
    """Give the rule the model's memory, unless its own has come as far."""
    if origin is False or type(rule) is Rule:
        return
    if found := _find(model) if origin is True else _Saved(os.fspath(origin)):
        carried = found.read()
        if int(carried.state["num_tasks"]) > rule.num_tasks:
            require(
                carried.method == Carried.of(rule).method,
                f"This model's earlier tasks are remembered by {carried.method}, and no other method can protect them. "
                f"Set method={carried.method!r}, or memory=False to give them up.",
            )
            rule.load_state_dict(carried.state)


def carry(model: nn.Module, rule: Rule) -> None:
    """Leave the rule's memory with the model, whose `save_pretrained` then saves it too."""
    if type(rule) is not Rule:
        _attach(model, Carried.of(rule) if rule.num_tasks else None)


def write(model: nn.Module, folder: str | os.PathLike[str], carried: Carried | None = None) -> None:
    """Add the memory to a folder that the model was saved to. PEFT puts adapters with other names in subfolders."""
    if rank() or not (found := carried or vars(_bare(model)).get(_ATTRIBUTE)):
        return
    content, adapters = None, getattr(model, "peft_config", {})
    with suppress(UsageError):  # a model that came without its file can be saved, and its mark shows the loss
        carried = found.read()
        content = save(
            {key: t.cpu().contiguous().clone() for key, t in carried.state.items()}, {"method": carried.method}
        )
    places = [Path(folder, "" if name == "default" else name) for name in adapters]
    for place in [place for place in places if (place / "adapter_config.json").exists()] or [Path(folder)]:
        files = {FILE: content} if content else {}
        if (path := place / ("adapter_config.json" if adapters else "config.json")).exists():
            config = json.loads(path.read_bytes())
            # PEFT drops a key that it does not know, except in this field.
            mark = {"auto_mapping": (config.get("auto_mapping") or {}) | {_MARK: True}} if adapters else {_MARK: True}
            files[path.name] = json_bytes(config | mark)
        write_together(place, files)


def _bare(model: Any) -> Any:
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    return model.get_base_model() if isinstance(model, PeftModel) else model


def _is_marked(adapter_config: Any) -> bool:
    return _MARK in (getattr(adapter_config, "auto_mapping", None) or {})


def _find(model: nn.Module) -> Carried | _Saved | None:
    bare = _bare(model)
    if _ATTRIBUTE in vars(bare):
        return vars(bare)[_ATTRIBUTE]
    require(
        not any(map(_is_marked, getattr(model, "peft_config", {}).values())),
        "This adapter has a memory of earlier tasks, but it was loaded before NullSpaceCallback, NullSpaceTrainer or "
        f"protect was imported, so its folder is not known. Import first. Or: {_WAYS_OUT}",
    )
    if getattr(getattr(bare, "config", None), _MARK, False):
        return _Saved(bare.name_or_path, {"revision": getattr(bare.config, "_commit_hash", None)})
    return None


def _attach(model: Any, memory: Carried | _Saved | None) -> None:
    vars(_bare(model))[_ATTRIBUTE] = memory
    for each in (extract_model_from_parallel(model, keep_torch_compile=False), _bare(model)):
        if hasattr(type(each), "save_pretrained"):
            each.save_pretrained = partial(_save_pretrained, each)
            each._upload_modified_files = partial(_upload, each)


def _save_pretrained(model: Any, save_directory: str, *args: Any, **kwargs: Any) -> Any:
    result = type(model).save_pretrained(model, save_directory, *args, **kwargs)
    write(model, save_directory)
    return result


def _upload(model: Any, working_dir: str, *args: Any, **kwargs: Any) -> Any:
    """`save_pretrained(push_to_hub=True)` uploads before it returns, and has no public hook between the two."""
    write(model, working_dir)
    return type(model)._upload_modified_files(model, working_dir, *args, **kwargs)


def _noting_the_source(load_adapter: Callable[..., Any], argument: str) -> Callable[..., Any]:
    """Neither PEFT nor transformers keeps where an adapter came from, and neither has a hook for it."""

    @wraps(load_adapter)
    def load(model: Any, *args: Any, **kwargs: Any) -> Any:
        given = kwargs | (kwargs.get("adapter_kwargs") or {})
        options = {key: given[key] for key in ("subfolder", "revision", "cache_dir", "token") if given.get(key)}
        result = load_adapter(model, *args, **kwargs)
        name = (args[1] if len(args) > 1 else kwargs.get("adapter_name")) or "default"
        if (source := args[0] if args else kwargs.get(argument)) and _is_marked(
            getattr(model, "peft_config", {}).get(name)
        ):
            _attach(model, _Saved(str(Path(source).resolve() if Path(source).exists() else source), options))
        return result

    return load


PeftModel.load_adapter = _noting_the_source(PeftModel.load_adapter, "model_id")  # type: ignore[method-assign]
PeftAdapterMixin.load_adapter = _noting_the_source(PeftAdapterMixin.load_adapter, "peft_model_id")  # type: ignore[method-assign]
