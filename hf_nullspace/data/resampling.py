"""A checkpoint's preprocessing, and the training crop, on whole batches in torch.

Shapes: B images, H × W stored pixels, C channels, S source and T target positions along one axis.
"""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hf_nullspace.runtime.precision import exact_products

if TYPE_CHECKING:
    from hf_nullspace.data.preprocessing import Preprocessing


def pixel_values(preprocessing: Preprocessing, pixels_BHWC: Tensor, min_crop_area: float) -> Tensor:
    count, height, width, _ = pixels_BHWC.shape
    device, size, resample = pixels_BHWC.device, preprocessing.size, preprocessing.resample
    pixels = pixels_BHWC.permute(0, 3, 1, 2).contiguous().float()
    fitted = (height, width) == size
    if not fitted or min_crop_area < 1:
        boxes = _constant([(0, 0, width, height) if fitted else preprocessing.visible_box(height, width)], device)
        if min_crop_area < 1:
            boxes = _random_boxes(boxes, count, min_crop_area)
        left, top, right, bottom = boxes.unbind(1)
        with exact_products(device):
            # Pillow's order of passes, and its rounding to whole grey levels after each.
            pixels = pixels @ _filter(resample, left, right, width, size[1]).mT[:, None]
            pixels = _filter(resample, top, bottom, height, size[0])[:, None] @ _round_(pixels)
        _round_(pixels)
    mean, std = (_constant([preprocessing.mean, preprocessing.std], device) * 255)[..., None, None]
    return pixels.sub_(mean).div_(std)


def _filter(resample: str, start_B: Tensor, stop_B: Tensor, source: int, target: int) -> Tensor:
    """Pillow's resampling of the span [start, stop) as one T × S matrix per image.

    `interpolate` takes one box for a whole batch, and `grid_sample` has another cubic and no antialiasing.
    """
    step_B11 = ((stop_B - start_B) / target)[:, None, None]
    centres_BT1 = start_B[:, None, None] + (torch.arange(target, device=start_B.device)[:, None] + 0.5) * step_B11
    x = (torch.arange(source, device=start_B.device) + 0.5 - centres_BT1).abs_().div_(step_B11.clamp(min=1))
    if resample == "bilinear":
        weights_BTS = (1 - x).clamp_(min=0)
    else:  # Keys' cubic with a = −1/2, which is 0 at 2
        x = x.clamp_(max=2)
        weights_BTS = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    return weights_BTS / weights_BTS.sum(-1, keepdim=True)


def _random_boxes(within_14: Tensor, count: int, min_area: float) -> Tensor:
    """Each image draws ten shapes and takes the first that fits, or else the whole box."""
    corner_12, extent_12 = within_14[:, :2], within_14[:, 2:] - within_14[:, :2]
    area, ratio = torch.rand(2, count, 10, device=within_14.device)
    area = (min_area + (1 - min_area) * area) * extent_12.prod()
    ratio = torch.exp((2 * ratio - 1) * math.log(4 / 3))
    shapes = torch.cat([torch.stack([area * ratio, area / ratio], -1).sqrt(), extent_12.expand(count, 1, 2)], 1)
    first_B = (shapes <= extent_12).all(-1).byte().argmax(1)
    extent_B2 = shapes.take_along_dim(first_B[:, None, None], 1)[:, 0]
    corner_B2 = corner_12 + torch.rand_like(extent_B2) * (extent_12 - extent_B2)
    return torch.cat([corner_B2, corner_B2 + extent_B2], 1)


def _round_(pixels: Tensor) -> Tensor:
    return pixels.add_(0.5).floor_().clamp_(0, 255)


def _constant(values: list[Any], device: torch.device) -> Tensor:
    # A blocking copy would make the host wait for the GPU to finish the previous step.
    return torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True)
