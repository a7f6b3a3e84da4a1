import numpy as np
import pytest
import torch
from PIL import Image

from hf_nullspace import UsageError
from hf_nullspace.data import cache
from hf_nullspace.data.cache import decode
from hf_nullspace.data.preprocessing import Preprocessing

PREPROCESSING = Preprocessing((32, 32), (32, 32), "bicubic", (0.5,) * 3, (0.5,) * 3)


@pytest.mark.parametrize(
    ("sizes", "stored"), [([(8, 6)] * 3, (6, 8)), ([(64, 64)] * 3, (32, 32)), ([(8, 8), (8, 8), (9, 8)], (32, 32))]
)
def test_images_are_stored_no_larger_than_needed(sizes, stored):
    pixels = decode([Image.new("RGB", size, (index, 0, 0)) for index, size in enumerate(sizes)], PREPROCESSING)
    assert (pixels.dtype, pixels.shape) == (torch.uint8, (3, *stored, 3))
    assert pixels[:, 0, 0, 0].tolist() == [0, 1, 2]


def test_a_large_cache_is_a_mapped_file_with_the_same_pixels(monkeypatch):
    images = [Image.new("RGB", (40, 50), (index, 1, 2)) for index in range(5)]
    in_memory = decode(images, PREPROCESSING)
    monkeypatch.setattr(cache, "_MAX_BYTES_IN_MEMORY", 100)
    assert isinstance(cache._allocate((5, 32, 32, 3)), np.memmap)
    assert torch.equal(decode(images, PREPROCESSING), in_memory)


@pytest.mark.parametrize(
    ("image", "suffix", "colour"),
    [
        (Image.new("L", (4, 4), 90), "png", [90, 90, 90]),
        (Image.new("I;16", (4, 4), 90 * 257), "png", [90, 90, 90]),
        (Image.new("I;16", (4, 4), 90 * 257), "pgm", [90, 90, 90]),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "png", [255, 255, 255]),
        (Image.new("RGB", (4, 4), (255, 0, 0)).convert("P"), "gif", [255, 0, 0]),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "tiff", [255, 0, 0]),
    ],
)
def test_modes_look_as_in_a_viewer(image, suffix, colour, tmp_path):
    image.save(tmp_path / f"a.{suffix}")
    assert decode([tmp_path / f"a.{suffix}", image], PREPROCESSING)[:, 0, 0].tolist() == [colour, colour]


def test_exif_rotation_is_applied_to_files_and_open_images(tmp_path):
    upright = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 4, 3), dtype=np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as opened:
        pixels = decode([upright, tmp_path / "a.png", opened], PREPROCESSING)
    assert torch.equal(pixels[1], pixels[0]) and torch.equal(pixels[2], pixels[0])


def test_every_unreadable_image_is_named(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "good.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "good.jpg").read_bytes()[:900])
    (tmp_path / "empty.png").touch()
    with pytest.raises(UsageError, match=r"(?s)3 of the images.*cut\.jpg.*empty\.png.*absent\.png"):
        decode([tmp_path / name for name in ("good.jpg", "cut.jpg", "empty.png", "absent.png")], PREPROCESSING)
