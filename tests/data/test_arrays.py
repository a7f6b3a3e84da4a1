from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image

from hf_nullspace.data.images import each_image, open_rgb

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 24, 3), dtype=np.uint8)
PIXELS[0] = 255
CHW = torch.from_numpy(PIXELS).permute(2, 0, 1)


def png(pixels):
    Image.fromarray(pixels).save(file := BytesIO(), "PNG")
    return file


@pytest.mark.parametrize(
    "image",
    [PIXELS, PIXELS / 255, PIXELS.astype(np.float32), PIXELS.astype(int), CHW, (CHW / 255).requires_grad_(), CHW[None]],
    ids=range(7),
)
def test_pixels_in_any_form_are_the_same_image(image):
    stack = torch.stack if torch.is_tensor(image) else np.stack
    for given, count in ((image, 1), ([image, image], 2), (stack([image.squeeze()] * 3), 3)):
        assert np.array_equal([open_rgb(one) for one in each_image(given)], [PIXELS] * count)


def test_an_open_file_is_one_image_and_stays_open():
    file = png(PIXELS)
    for given in (file, file, file.getvalue()):
        assert np.array_equal([open_rgb(one) for one in each_image(given)], [PIXELS])


@pytest.mark.parametrize(
    ("image", "why"), [(CHW / 64 - 2, "before normalising"), (np.zeros(5), "is no image"), (7, "not an image")]
)
def test_what_is_no_picture_is_refused_with_the_cause(image, why):
    with pytest.raises(ValueError, match=why):
        open_rgb(image)


@pytest.mark.parametrize("top", [1023, 4095, 65535])
def test_a_sensors_range_keeps_its_detail_whatever_one_pixel_says(top):
    levels = np.linspace(0, top, 4096).reshape(64, 64).astype(np.uint16)
    plain = np.asarray(open_rgb(png(levels)), int)
    levels[0, 0] = 65535
    assert len(np.unique(plain)) == 256
    assert np.abs(np.asarray(open_rgb(png(levels))) - plain)[1:].max() <= 1
