"""Folders written from lists of names, and what the reader makes of them."""

from io import BytesIO
from pathlib import Path

from PIL import Image

from hf_nullspace.classifier.task_data import TaskData
from hf_nullspace.data.reading import Reading
from hf_nullspace.data.walk import has_image_suffix

Image.new("RGB", (4, 4)).save(_PNG := BytesIO(), "PNG")


def make_files(root, *names, texts=None):
    for name, text in (dict.fromkeys(names, "notes") | (texts or {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        content = text if isinstance(text, bytes) else text.encode()
        (root / name).write_bytes(_PNG.getvalue() if has_image_suffix(name) else content)
    return root


def read(data, test=False, **reading):
    """The class of each image, by its path from `data` or from the folder of that table."""
    task, root = TaskData.read(data, Reading(**reading), test), data if data.is_dir() else data.parent
    paths = [str(Path(image["path"]).relative_to(root)) for image in task.images]
    assert len(set(paths)) == len(paths)
    return {path: task.classes[label] for path, label in zip(paths, task.labels.tolist(), strict=True)}
