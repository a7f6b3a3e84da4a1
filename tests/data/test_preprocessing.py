import numpy as np
import pytest
import torch
from PIL import Image
from transformers import CLIPImageProcessorPil, SiglipImageProcessorPil

from hf_nullspace.data.cache import decode
from hf_nullspace.data.preprocessing import Preprocessing
from hf_nullspace.data.resampling import _random_boxes

PROCESSORS = {
    "clip": CLIPImageProcessorPil(),
    "clip, with a margin": CLIPImageProcessorPil(size={"shortest_edge": 256}),
    "siglip": SiglipImageProcessorPil(),
    "bilinear": SiglipImageProcessorPil(resample=2, size={"height": 96, "width": 128}),
    "unnormalised": SiglipImageProcessorPil(do_normalize=False),
}


def noise(height, width, seed=0):
    """White noise shows any shift or difference of filter at its largest."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def grey_levels(difference, preprocessing):
    return difference.abs() * torch.tensor(preprocessing.std)[:, None, None] * 255


@pytest.mark.parametrize("name", PROCESSORS)
@pytest.mark.parametrize(
    "sizes",
    [[(32, 32)] * 2, [(8, 8)], [(37, 61)], [(300, 40)], [(224, 224)], [(375, 500)], [(32, 32), (501, 333), (64, 48)]],
    ids=str,
)
def test_batches_match_the_image_processor(name, sizes):
    images = [noise(*size, seed) for seed, size in enumerate(sizes)]
    preprocessing = Preprocessing.from_processor(PROCESSORS[name])
    expected = PROCESSORS[name](images, return_tensors="pt")["pixel_values"]
    pixels = decode(images, preprocessing)
    tolerance = 0.001 if pixels.shape[1:3] == preprocessing.size else 0.05
    assert grey_levels(preprocessing(pixels) - expected, preprocessing).mean() < tolerance


def test_autocast_does_not_round_the_pixels():
    preprocessing = Preprocessing.from_processor(PROCESSORS["clip"])
    pixels = decode([noise(32, 32)], preprocessing)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = preprocessing(pixels)
    assert torch.equal(under_autocast, preprocessing(pixels))


@pytest.mark.parametrize("side", [32, 224])
def test_a_random_crop_is_pillows_crop_of_that_box(side):
    preprocessing, image = Preprocessing.from_processor(PROCESSORS["siglip"]), noise(side, side)
    torch.manual_seed(0)
    boxes = _random_boxes(torch.tensor([[0.0, 0, side, side]]), 3, 0.5)
    torch.manual_seed(0)
    actual = preprocessing(decode([image] * 3, preprocessing), min_crop_area=0.5)

    crops = [image.resize((224, 224), Image.Resampling.BICUBIC, tuple(box)) for box in boxes.tolist()]
    expected = PROCESSORS["siglip"](crops, return_tensors="pt")["pixel_values"]
    assert grey_levels(actual - expected, preprocessing).mean() < 0.05
    assert not torch.equal(actual[0], actual[1])


def test_random_boxes_keep_to_their_area_and_aspect():
    torch.manual_seed(0)
    left, top, right, bottom = _random_boxes(torch.tensor([[4.0, 0, 36, 32]]), 2000, 0.9).unbind(1)
    area, aspect = (right - left) * (bottom - top) / 32**2, (right - left) / (bottom - top)
    assert left.min() >= 4 and top.min() >= 0 and right.max() <= 36.001 and bottom.max() <= 32.001
    assert 0.9 - 1e-5 <= area.min() < 0.91 and 0.99 < area.max() <= 1 + 1e-5
    assert 3 / 4 <= aspect.min() < 0.95 and 1.05 < aspect.max() <= 4 / 3
