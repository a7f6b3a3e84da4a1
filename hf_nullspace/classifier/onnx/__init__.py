"""The export for ONNX Runtime. Only writing one needs torch."""

import os
from importlib.util import find_spec
from pathlib import Path

from hf_nullspace.errors import require

GRAPH, SETTINGS = "model.onnx", "nullspace_onnx.json"


def is_onnx_export(folder: str | os.PathLike[str]) -> bool:
    return (Path(folder).expanduser() / SETTINGS).is_file()


def require_installed(*modules: str) -> None:
    missing = [name for name in modules if find_spec(name) is None]
    require(not missing, f'An ONNX export needs {", ".join(missing)}. Run: pip install "hf-nullspace[onnx]"')
