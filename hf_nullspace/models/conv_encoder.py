"""A conv net as a classifier holds it while it learns: the trunk, with the heads apart."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from hf_nullspace.models.conv_net import ConvNetConfig, task_columns
from hf_nullspace.models.conv_trunks import ARCHITECTURES, Trunk
from hf_nullspace.models.norm_statistics import norms_of
from hf_nullspace.models.task_scaling import is_scaling, shape_scalings
from hf_nullspace.models.weights import copy_to_cpu, require_fitting


class ConvEncoder(nn.Module):
    """`Encoder`'s counterpart. It trains in `dtype`, and always predicts in float32."""

    has_text = False

    def __init__(self, config: ConvNetConfig, device: torch.device, dtype: torch.dtype, seed: int) -> None:
        super().__init__()
        self.config, self.device, self.dtype = config, device, dtype
        self.architecture = ARCHITECTURES[config.backbone]
        self.embedding_size, self.image_size = self.architecture.width, self.architecture.image_size
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.trunk = Trunk(config.backbone, scramble=config.scramble_pixels)
            for layer in self.trunk.modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    self.architecture.initialise(layer.weight)
        self.to(device).eval()

    def image_features(self, pixel_values: Tensor) -> Tensor:
        return self.trunk(pixel_values)

    def weights(self) -> dict[str, Tensor]:
        """A copy of the trunk's tensors, under their names in `ConvNet`."""
        return copy_to_cpu(self.state_dict())

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        shape_scalings(self, {key: tensor.shape for key, tensor in weights.items() if is_scaling(key)})
        num_tasks = next((len(tensor) for key, tensor in weights.items() if key.endswith(".task_mean")), 0)
        for norm in norms_of(self.trunk):
            norm.task_mean, norm.task_var = (norm.weight.new_zeros(num_tasks, norm.num_features) for _ in range(2))
        require_fitting(weights, self.state_dict())
        self.load_state_dict(weights)


class ConvTaskModel(nn.Module):
    """The cross-entropy of each image within its own task's head. Labels and logits are by class id.

    Args:
        weight_CD: The heads of all tasks.
        first: The first class id whose head trains. Earlier heads are not even computed.
    """

    tasks_C: Tensor

    def __init__(self, encoder: ConvEncoder, weight_CD: Tensor, task_sizes: list[int], first: int) -> None:
        super().__init__()
        self.trunk, self.first, self.config = encoder.trunk, first, encoder.config
        self.heads = nn.Parameter(weight_CD[first:].to(encoder.device, copy=True))
        tasks_C = torch.zeros(len(weight_CD), dtype=torch.long, device=encoder.device)
        for task, columns in enumerate(task_columns(task_sizes)):
            tasks_C[columns] = task
        self.register_buffer("tasks_C", tasks_C)

    def forward(self, pixel_values: Tensor, labels: Tensor) -> dict[str, Tensor]:
        with nullcontext() if self.training else torch.autocast(pixel_values.device.type, enabled=False):
            logits = nn.functional.pad(self.trunk(pixel_values) @ self.heads.mT, (self.first, 0)).float()
        logits = logits.masked_fill(self.tasks_C != self.tasks_C[labels, None], -torch.inf)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}
