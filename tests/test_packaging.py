import json
import zipfile

from tests.support import QUICK, ROOT, flags, python


def test_the_wheel_trains_away_from_the_checkout(clip, tmp_path):
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    elsewhere = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path / "site")}}

    located = python("-c", "from hf_nullspace.files import shipped; print(shipped('recipes'))", **elsewhere).stdout
    assert located.startswith(str(tmp_path)) and str(ROOT) not in located
    python("-m", "hf_nullspace", "train", *flags(QUICK | {"model_name_or_path": clip}), **elsewhere)
    assert len(json.loads((tmp_path / "runs/quickstart/results.json").read_text())["accuracy_matrix"]) == 5
