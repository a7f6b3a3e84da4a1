"""A checkpoint's image preprocessing. Fitting an image needs no torch, so that an ONNX export can do it too."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image

from hf_nullspace.errors import UsageError, require

if TYPE_CHECKING:
    from torch import Tensor

MAX_SIDE = 1024


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre, scale to [0, 1] and normalise. Sizes are (height, width)."""

    resize: int | tuple[int, int]
    """The length of the shorter side, or both lengths."""
    size: tuple[int, int]
    resample: Literal["bicubic", "bilinear"]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def __post_init__(self) -> None:
        resized = (self.resize,) * 2 if isinstance(self.resize, int) else self.resize
        fitting = all(1 <= side <= full <= MAX_SIDE for side, full in zip(self.size, resized, strict=True))
        require(fitting, f"Images cannot be resized to {self.resize} and cut to {self.size}; the limit is {MAX_SIDE}.")
        usable = all(map(math.isfinite, self.mean + self.std)) and min(self.std) > 0
        require(usable, f"Images cannot be normalised by the mean {self.mean} and the deviation {self.std}.")

    @property
    def decoded_side(self) -> int:
        """A photo that is decoded to at least this many pixels a side gives nearly what it would give whole."""
        return 3 * (self.resize if isinstance(self.resize, int) else max(self.resize)) // 2

    @classmethod
    def from_processor(cls, processor: Any) -> Preprocessing:
        """Read the settings of a transformers image processor, and check that they give what it gives."""
        import torch

        settings = processor.to_dict()
        try:
            found = cls._of_timm(settings["data_config"]) if "data_config" in settings else cls._of_settings(settings)
        except (KeyError, TypeError, AttributeError) as error:
            raise UsageError("The checkpoint's image processor does not give images of one fixed size.") from error
        ramps = [Image.linear_gradient("L").rotate(angle).resize((300, 200)) for angle in (0, 90, 180)]
        image = Image.merge("RGB", ramps)
        ours, theirs = found(torch.from_numpy(np.array(found.fit(image)))[None]), processor(image, return_tensors="pt")
        same = (
            ours.shape == theirs["pixel_values"].shape
            and (ours - theirs["pixel_values"]).abs().mean() < ours.std() / 30
        )
        require(
            same, "The checkpoint's image processor does more than resize, crop and normalise, which is not supported."
        )
        return found

    @classmethod
    def _of_settings(cls, settings: dict[str, Any]) -> Preprocessing:
        size = settings["size"]
        resize: Any = size.get("shortest_edge") or (size["height"], size["width"])
        crop = settings["crop_size"] if settings.get("do_center_crop") else size
        if settings.get("crop_pct") and "height" not in crop:  # ConvNeXt's, which ResNets share
            crop = {"height": resize, "width": resize}
            resize = int(resize / settings["crop_pct"]) if resize < 384 else (resize, resize)
        # (factor · x − mean) / std, restated for x / 255.
        gain = 255 * (settings["rescale_factor"] if settings["do_rescale"] else 1)
        mean, std = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else (0, 1)
        mean, std = (np.broadcast_to(np.float64(values), 3) for values in (mean, std))
        std = std * std if settings.get("include_top") else std  # EfficientNet's divides twice
        smooth = Image.Resampling(settings["resample"]) in (Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)
        levels: Any = (tuple((values / gain).tolist()) for values in (mean, std))
        return cls(resize, (crop["height"], crop["width"]), "bicubic" if smooth else "bilinear", *levels)

    @classmethod
    def _of_timm(cls, config: dict[str, Any]) -> Preprocessing:
        size = tuple(config["input_size"][1:])
        full = tuple(math.floor(side / config["crop_pct"]) for side in size)
        resize: Any = full if config.get("crop_mode") == "squash" else max(full)
        resample: Any = "bilinear" if config["interpolation"] == "bilinear" else "bicubic"
        return cls(resize, size, resample, tuple(config["mean"]), tuple(config["std"]))

    def at_size(self, side: int) -> Preprocessing:
        """For square images of this size, of which the crop keeps the same share."""
        if isinstance(self.resize, int):
            return replace(self, resize=round(self.resize * side / min(self.size)), size=(side, side))
        height, width = (round(full * side / kept) for full, kept in zip(self.resize, self.size, strict=True))
        return replace(self, resize=(height, width), size=(side, side))

    def processor(self) -> Any:
        """A stock image processor that does the same."""
        from transformers import BitImageProcessorPil

        sides = ("height", "width")
        resize = (
            {"shortest_edge": self.resize}
            if isinstance(self.resize, int)
            else dict(zip(sides, self.resize, strict=True))
        )
        return BitImageProcessorPil(
            size=resize,
            crop_size=dict(zip(sides, self.size, strict=True)),
            resample=Image.Resampling[self.resample.upper()],
            image_mean=list(self.mean),
            image_std=list(self.std),
        )

    def fit(self, image: Image.Image) -> Image.Image:
        """Resize and crop one image to the model's size, exactly as the checkpoint's processor does."""
        resample = Image.Resampling[self.resample.upper()]
        height, width, top, left = self._layout(image.height, image.width)
        if height * width > 64 * math.prod(self.size):  # a thin strip: enlarge only the part that stays
            return image.resize(self.size[::-1], resample, self.visible_box(image.height, image.width))
        return image.resize((width, height), resample).crop((left, top, left + self.size[1], top + self.size[0]))

    def __call__(self, pixels_BHWC: Tensor, min_crop_area: float = 1.0) -> Tensor:
        """Turn uint8 images into `pixel_values`, on their device. Images of the model's size count as fitted.

        Args:
            min_crop_area: Below 1, each image is a random crop of at least this share of its area, with sides in a
                ratio of 3/4 to 4/3. The crops come from torch's global generator.
        """
        from hf_nullspace.data.resampling import pixel_values

        return pixel_values(self, pixels_BHWC, min_crop_area)

    def _layout(self, height: int, width: int) -> tuple[int, int, int, int]:
        """An image's height and width after resizing, and the top and left of the central crop."""
        if isinstance(self.resize, int):
            full_height, full_width = (self.resize * side // min(height, width) for side in (height, width))
        else:
            full_height, full_width = self.resize
        return full_height, full_width, (full_height - self.size[0]) // 2, (full_width - self.size[1]) // 2

    def visible_box(self, height: int, width: int) -> tuple[float, float, float, float]:
        """The part of an image (left, top, right, bottom) that is left after resizing it and cropping the centre."""
        full_height, full_width, top, left = self._layout(height, width)
        return (
            left * width / full_width,
            top * height / full_height,
            (left + self.size[1]) * width / full_width,
            (top + self.size[0]) * height / full_height,
        )
