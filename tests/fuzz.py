"""Damages recipes and saved models at random: `python -m tests.fuzz [CASES] [SEED]`. CI does not run it.

Each must be read, or be refused with a `UsageError`, within seconds and 4 GB. Anything else is printed.
"""

import hashlib
import json
import random
import resource
import shutil
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from safetensors.torch import load, save
from transformers.utils import logging

from hf_nullspace import ContinualClassifier, UsageError
from hf_nullspace.classifier.model_files import FORMAT_VERSION, MANIFEST
from hf_nullspace.experiment import plan
from hf_nullspace.recipe_files import load_recipe, shipped_recipes

VALUES = [None, True, -1, 0, 1, 2.5, 10**9, 10**30, 1e308, "", "x", "../x", "\0", [], [0], ["x"], [[]], {}, {"x": 1}]
SIGNS = [b"\0", b"\xff", b"\t", b"\r", b"\n", b": ", b"- ", b"[", b"{", b"&a ", b"*a", b"!!", b"? ", b'"', b"<<: "]


class Read(Exception):
    """The recipe has passed every check that needs no model."""


def damaged_bytes(content, draw):
    for _ in range(draw.randint(1, 4)):
        place = draw.randrange(min(len(content), 2000) + 1)
        content = content[:place] + draw.choice(SIGNS) + content[place + draw.randint(0, 3) :]
    return content


def damaged_value(value, draw):
    if not (isinstance(value, dict | list) and value and draw.random() < 0.9):
        return draw.choice(VALUES)
    key = draw.choice(list(value)) if isinstance(value, dict) else draw.randrange(len(value))
    if draw.random() < 0.1:
        del value[key]
    else:
        value[key] = damaged_value(value[key], draw)
    return value


def damaged_tensors(tensors, draw):
    key = draw.choice(sorted(tensors))
    old = tensors.pop(key)
    others = [old.flatten(), old[None], old.double(), old.bool(), torch.zeros(()), torch.zeros(10**9, 0), old * 1e38]
    return tensors | draw.choice([{}, {key + "x": old}, *({key: other} for other in others)])


def recipe(folder, draw):
    values = load_recipe(draw.choice(sorted(shipped_recipes()))).values
    key = draw.choice([*values, *plan.setting_types()])
    text = "".join(f"{k}: {json.dumps(v)}\n" for k, v in (values | {key: damaged_value(values.get(key), draw)}).items())
    (folder / "a.yaml").write_bytes(text.encode() if draw.random() < 0.7 else damaged_bytes(text.encode(), draw))
    with patch.object(plan.Checkpoint, "find", side_effect=Read):
        plan.make_plan(load_recipe(str(folder / "a.yaml")))


def model(folder, draw):
    shutil.rmtree(folder / "copy", ignore_errors=True)
    copy = shutil.copytree(draw.choice(sorted(folder.glob(f"*/{MANIFEST}"))).parent, folder / "copy")
    base = folder / "base" if (copy / "adapter_config.json").exists() else None
    path = draw.choice([copy / MANIFEST, *sorted(copy.glob("*.json")), *sorted(copy.glob("*.safetensors"))])
    content = path.read_bytes()
    if draw.random() < 0.2:
        path.write_bytes(damaged_bytes(content, draw))
    elif path.suffix == ".json":
        path.write_text(json.dumps(damaged_value(json.loads(content), draw)))
    else:
        path.write_bytes(save(damaged_tensors(load(content), draw)))
    if path.suffix != ".json":  # whoever forges a file can set its digest too
        manifest = json.loads((copy / MANIFEST).read_text())
        manifest["sha256"][path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
        (copy / MANIFEST).write_text(json.dumps(manifest))
    classifier = ContinualClassifier.from_pretrained(copy, base_model=base)
    classifier.predict([folder / "0.png"], task=None if base else 0)
    classifier.save_pretrained(copy)


def main(cases=1000, seed=0):
    logging.disable_progress_bar()
    resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("A case took over 20 s."))
    outcomes, draw = Counter(), random.Random(seed)
    with TemporaryDirectory() as scratch:
        shutil.unpack_archive(Path(__file__).parent / f"saved_models/format_{FORMAT_VERSION}.tar.xz", scratch)
        for reader in [recipe, model] * cases:
            signal.alarm(20)
            try:
                reader(Path(scratch), draw)
                raise Read
            except (Read, UsageError) as error:
                outcomes[reader.__name__, type(error).__name__] += 1
            except Exception as error:
                own = [frame for frame in traceback.extract_tb(error.__traceback__) if "hf_nullspace" in frame.filename]
                outcomes["FAULT", own and f"{own[-1].filename}:{own[-1].lineno}", repr(error)[:100]] += 1
    for outcome, count in sorted(outcomes.items(), key=str):
        print(count, *outcome)
    return any(outcome[0] == "FAULT" for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
