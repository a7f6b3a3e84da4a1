import gc
import os
import shutil
import tempfile

# The suite runs on the CPU, where results repeat bit for bit. `make test-gpu` runs the tests that need a GPU.
if "HF_NULLSPACE_TEST_GPU" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["ACCELERATE_USE_CPU"] = "true"
# The Hub's client raises OverflowError for a timeout of over 24 days, which is how some caches say "never".
if "HF_HUB_ETAG_TIMEOUT" in os.environ:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ["HF_HUB_ETAG_TIMEOUT"]), 86400))
# Subprocesses too keep their feature cache out of the user's.
os.environ["HF_ASSETS_CACHE"] = tempfile.mkdtemp()

import pytest
from accelerate.state import AcceleratorState, GradientState

from hf_nullspace.cli import main
from tests.support import FAMILIES, VISION_ONLY, colour_tasks, colours, photo_folder, save_tiny_checkpoint


def pytest_collection_modifyitems(items):
    """The slowest files first, so that no process is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_pretrained.py", "test_methods.py", "test_scripts.py"))


def pytest_collection_finish():
    gc.freeze()  # `Trainer` collects before each task, and would spend most of a tiny one on the libraries' objects


def pytest_sessionfinish():
    shutil.rmtree(os.environ["HF_ASSETS_CACHE"])


@pytest.fixture(autouse=True)
def fresh_accelerate_state():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    tiny = {family: save_tiny_checkpoint(family, tmp_path_factory.mktemp(family)) for family in FAMILIES + VISION_ONLY}
    return tiny | {"alexnet": "alexnet"}


@pytest.fixture(params=FAMILIES)
def checkpoint(request, checkpoints):
    return checkpoints[request.param]


@pytest.fixture(scope="session")
def clip(checkpoints):
    return checkpoints["clip"]


@pytest.fixture(scope="session")
def tasks():
    return colour_tasks()


@pytest.fixture(scope="session")
def colours_on_disk(tmp_path_factory):
    """A local copy of a Hub dataset."""
    folder = tmp_path_factory.mktemp("colours")
    for name, split in colours(test=5).items():
        split.to_parquet(folder / "data" / f"{name}-00000-of-00001.parquet")
    return str(folder)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs the command line in this process, in a folder with the photo folders `one` and `two`."""
    monkeypatch.chdir(tmp_path)
    photo_folder(tmp_path / "one", {"dog": "red", "cat": "blue"}, count=6)
    photo_folder(tmp_path / "two", {"ant": "green", "no": "yellow"}, count=6)

    def run(*words, status=0):
        capsys.readouterr()
        actual = main(list(map(str, words)))
        output = capsys.readouterr()
        assert actual == status, output.err
        return output

    return run


@pytest.fixture
def model(command, clip):
    command("learn", "model", "one", "--model_name_or_path", clip)
    return "model"
