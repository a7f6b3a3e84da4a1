from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps

from hf_nullspace import UsageError
from hf_nullspace.data import cache
from hf_nullspace.data.cache import decode
from hf_nullspace.data.images import open_rgb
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
        (Image.new("F", (4, 4), 90 / 255), "tiff", [90, 90, 90]),
        (Image.new("I", (4, 4), 90 * 257), "tiff", [90, 90, 90]),
        (Image.new("1", (4, 4), 1), "bmp", [255, 255, 255]),
        (Image.new("LA", (4, 4), (90, 0)), "png", [255, 255, 255]),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "webp", [255, 255, 255]),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "png", [255, 255, 255]),
        (Image.new("RGB", (4, 4), (255, 0, 0)).convert("P"), "gif", [255, 0, 0]),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "tiff", [255, 0, 0]),
    ],
)
def test_modes_look_as_in_a_viewer(image, suffix, colour, tmp_path):
    image.save(tmp_path / f"a.{suffix}")
    assert decode([tmp_path / f"a.{suffix}", image], PREPROCESSING)[:, 0, 0].tolist() == [colour, colour]


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_to_files_and_open_images(orientation, suffix, tmp_path):
    stored = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 4, 3), dtype=np.uint8))
    stored.getexif()[0x0112] = orientation
    stored.save(path := tmp_path / f"a.{suffix}", exif=stored.getexif(), lossless=True)
    upright = torch.tensor(np.asarray(ImageOps.exif_transpose(stored)))
    with Image.open(path) as opened:
        pixels = decode([path, opened, opened], PREPROCESSING)
    assert all(torch.equal(image, upright) for image in pixels)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_damage_to_exif_or_a_profile_makes_a_photo_unreadable():
    exif, rng = Image.Exif(), np.random.default_rng(0)
    exif.update({0x0112: 6, 0x010F: "maker", 0x011A: 72.0})
    exif.get_ifd(0x8769)[0x829A] = 0.01
    for _ in range(200):
        tags = bytearray(exif.tobytes())
        for place in rng.integers(6, len(tags), 3):
            tags[place] = rng.integers(256)
        Image.new("RGB", (8, 4), "white").save(file := BytesIO(), "JPEG", exif=bytes(tags), icc_profile=b"broken")
        assert decode([{"bytes": file.getvalue()}], PREPROCESSING).min() == 255


def test_a_colour_profile_is_followed(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    for profile, colour in ((srgb, [255, 0, 0]), (swapped, [0, 0, 255])):
        Image.new("RGB", (4, 4), "red").save(tmp_path / "a.png", icc_profile=profile)
        assert decode([tmp_path / "a.png"], PREPROCESSING)[0, 0, 0].tolist() == colour


def test_a_large_jpeg_is_decoded_small_and_gives_nearly_the_same_pixels(tmp_path):
    coarse = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 16, 3), dtype=np.uint8))
    coarse.resize((800, 600), Image.Resampling.BICUBIC).save(tmp_path / "a.jpg", quality=95)
    assert open_rgb(tmp_path / "a.jpg", PREPROCESSING.decoded_side).size == (100, 75)
    reduced, whole = decode([tmp_path / "a.jpg", open_rgb(tmp_path / "a.jpg")], PREPROCESSING).float()
    assert (reduced - whole).abs().mean() < 1


def test_a_disk_too_small_for_the_decoded_images_is_named():
    with pytest.raises(UsageError, match="Set TMPDIR"):
        cache._allocate((10**12, 32, 32, 3))


def test_every_unreadable_image_is_named(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "good.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "good.jpg").read_bytes()[:900])
    (tmp_path / "empty.png").touch()
    with pytest.raises(UsageError, match=r"(?s)3 of the images.*cut\.jpg.*empty\.png.*absent\.png"):
        decode([tmp_path / name for name in ("good.jpg", "cut.jpg", "empty.png", "absent.png")], PREPROCESSING)
