"""The three networks of the GPCNS paper, up to their heads. No layer has a bias."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_nullspace.backbones.conv.layers import Dropout, EarlyProjectedLinear, TaskNorm

Layers = dict[str, nn.Module]


def _alexnet(num_tasks: int, width: int = 2048) -> Layers:
    layers: Layers = {}
    for n, (inputs, outputs, kernel, dropout) in enumerate([(3, 64, 4, 0.2), (64, 128, 3, 0.2), (128, 256, 2, 0.5)], 1):
        layers[f"conv{n}"] = nn.Conv2d(inputs, outputs, kernel, bias=False)
        layers[f"norm{n}"] = TaskNorm(outputs, num_tasks)
        # ReLU commutes with the other two, and after them has a quarter of the work.
        layers[f"after{n}"] = nn.Sequential(Dropout(dropout), nn.MaxPool2d(2), nn.ReLU())
    layers["flatten"] = nn.Flatten()
    for n, inputs in enumerate([1024, width], 1):
        layers[f"fc{n}"] = EarlyProjectedLinear(inputs, width)
        layers[f"norm{n + 3}"] = TaskNorm(width, num_tasks)
        layers[f"after{n + 3}"] = nn.Sequential(nn.ReLU(), Dropout(0.5))
    return layers


class _ResponseNorm(nn.Module):
    """`LocalResponseNorm(4, alpha=0.001 / 9)`, as a product over the channels: torch's 3-D pooling is far slower."""

    def forward(self, inputs: Tensor) -> Tensor:
        channels = torch.arange(inputs.shape[1], device=inputs.device)
        offsets = channels - channels[:, None]
        window = ((offsets >= -2) & (offsets <= 1))[..., None, None].to(inputs.dtype)
        energy = nn.functional.conv2d(inputs * inputs, window).float()
        return inputs * torch.exp(-0.75 * torch.log1p(energy * (0.001 / 9 / 4)))


def _lenet(num_tasks: int) -> Layers:
    layers: Layers = {}
    for n, (inputs, outputs) in enumerate([(3, 20), (20, 50)], 1):
        layers[f"conv{n}"] = nn.Conv2d(inputs, outputs, 5, padding=2, bias=False)
        layers[f"after{n}"] = nn.Sequential(nn.ReLU(), _ResponseNorm(), nn.MaxPool2d(3, 2, 1))
    fc1, fc2 = EarlyProjectedLinear(3200, 800), EarlyProjectedLinear(800, 500)
    return layers | {"flatten": nn.Flatten(), "fc1": fc1, "after3": nn.ReLU(), "fc2": fc2, "after4": nn.ReLU()}


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, num_tasks: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.norm1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), TaskNorm(outputs, num_tasks)
        self.conv2, self.norm2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), TaskNorm(outputs, num_tasks)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), TaskNorm(outputs, num_tasks)])

    def forward(self, inputs: Tensor) -> Tensor:
        return (self.norm2(self.conv2(self.norm1(self.conv1(inputs)).relu())) + self.shortcut(inputs)).relu()


def _resnet18(num_tasks: int) -> Layers:
    layers: Layers = {"conv": nn.Conv2d(3, 20, 3, 2, 1, bias=False), "norm": TaskNorm(20, num_tasks), "relu": nn.ReLU()}
    for n, (inputs, outputs) in enumerate([(20, 20), (20, 40), (40, 80), (80, 160)], 1):
        layers[f"stage{n}"] = nn.Sequential(_Block(inputs, outputs, num_tasks), _Block(outputs, outputs, num_tasks))
    return layers | {"pool": nn.AvgPool2d(2), "flatten": nn.Flatten()}


@dataclass(frozen=True)
class Architecture:
    layers: Any
    width: int
    """The number of features that a head reads."""
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    gain: float = 1.0
    """Weights, the heads' too, start uniform in ±gain / √inputs."""

    def initialise(self, weight: Tensor) -> Tensor:
        bound = self.gain / weight[0].numel() ** 0.5
        return nn.init.uniform_(weight, -bound, bound)


_CIFAR = [tuple(level / 255 for level in levels) for levels in [(125.3, 123.0, 113.9), (63.0, 62.1, 66.7)]]
ARCHITECTURES = {
    "alexnet": Architecture(_alexnet, 2048, 32, _CIFAR[0], _CIFAR[1]),
    "lenet": Architecture(_lenet, 500, 32, (0, 0, 0), (1, 1, 1), gain=6**0.5),
    "resnet18": Architecture(_resnet18, 1440, 84, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}


class Trunk(nn.Sequential):
    """From `pixel_values` to features.

    Args:
        scramble: Read each image's channel-first values as if they were channel-last, as the code behind the published
            CIFAR-100 Superclass results does.
    """

    def __init__(self, name: str, num_tasks: int = 0, scramble: bool = False) -> None:
        super().__init__(OrderedDict(ARCHITECTURES[name].layers(num_tasks)))
        self.scramble = scramble

    def forward(self, input: Tensor) -> Tensor:
        if self.scramble:
            input = input.reshape(len(input), *input.shape[2:], 3).permute(0, 3, 1, 2)
        return super().forward(input.contiguous(memory_format=torch.channels_last))
