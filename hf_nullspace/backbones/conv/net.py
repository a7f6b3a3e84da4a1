"""A conv net with one head per task, as a transformers model. Importing this module registers it."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForImageClassification, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import ImageClassifierOutput

from hf_nullspace.backbones.conv.trunks import ARCHITECTURES, Trunk
from hf_nullspace.backbones.task_scaling import shape_scalings
from hf_nullspace.backbones.task_view import viewing
from hf_nullspace.errors import require


class ConvNetConfig(PreTrainedConfig):
    """
    Args:
        backbone: `alexnet`, `lenet` or `resnet18`.
        task_sizes: The number of classes of each task. Class ids run through the tasks in order.
        scramble_pixels: See `Trunk`.
        scalings: The shapes of the trunk's task scalings, by key.
    """

    model_type = "nullspace_convnet"

    def __init__(
        self,
        backbone: str = "alexnet",
        task_sizes: list[int] | None = None,
        scramble_pixels: bool = False,
        scalings: dict[str, list[int]] | None = None,
        **kwargs: Any,
    ) -> None:
        self.backbone, self.task_sizes = backbone, task_sizes or []
        self.scramble_pixels, self.scalings = scramble_pixels, scalings or {}
        super().__init__(**kwargs)


def task_columns(task_sizes: list[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(task_sizes, initial=0))]


class ConvNet(PreTrainedModel):
    config_class = ConvNetConfig
    main_input_name = "pixel_values"

    def __init__(self, config: ConvNetConfig) -> None:
        super().__init__(config)
        self.trunk = Trunk(config.backbone, len(config.task_sizes), config.scramble_pixels)
        self.classifier = nn.Linear(ARCHITECTURES[config.backbone].width, sum(config.task_sizes), bias=False)
        shape_scalings(self.trunk, config.scalings)
        self.post_init()

    def forward(self, pixel_values: Tensor, task: int | None = None, labels: Tensor | None = None) -> Any:
        """Logits for all class ids. In evaluation mode, an image's do not depend on the others in its batch.

        Args:
            task: The images' task, counted from 0; other tasks' classes get −∞. Without it, each task's classes get
                the logits that they have under that task, which were never trained to be compared across tasks.
        """
        columns = task_columns(self.config.task_sizes)
        require(task is None or 0 <= task < len(columns), f"task={task} is not among 0 to {len(columns) - 1}.")
        logits = pixel_values.new_full((len(pixel_values), self.classifier.out_features), -torch.inf)
        for index in range(len(columns)) if task is None else [task]:
            with viewing(index, batch_statistics=self.training):
                logits[:, columns[index]] = self.classifier(self.trunk(pixel_values))[:, columns[index]]
        loss: Any = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return ImageClassifierOutput(loss=loss, logits=logits)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Conv2d | nn.Linear):
            ARCHITECTURES[self.config.backbone].initialise(module.weight)


AutoConfig.register(ConvNetConfig.model_type, ConvNetConfig)
AutoModel.register(ConvNetConfig, ConvNet)
AutoModelForImageClassification.register(ConvNetConfig, ConvNet)
