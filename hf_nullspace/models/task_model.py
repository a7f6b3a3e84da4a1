"""What one task trains."""

from typing import Any

from torch import Tensor, nn

from hf_nullspace.models.encoder import Encoder
from hf_nullspace.models.head import Head
from hf_nullspace.models.text_head import prompt_head


class TaskModel(nn.Module):
    """The cross-entropy over a fixed list of classes.

    All of the computation is inside `forward`, where mixed precision and gradient averaging expect it.

    Args:
        targets: A fixed head, or the prompts' token ids if the text tower trains, so that each step encodes them.
    """

    def __init__(self, encoder: Encoder, targets: Head | Tensor) -> None:
        super().__init__()
        self.encoder, self.targets = encoder, targets
        self.config = encoder.base.config

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        images_BD = nn.functional.normalize(self.encoder.image_features(pixel_values), dim=-1)
        head = self.targets if isinstance(self.targets, Head) else prompt_head(self.encoder, self.targets)
        logits = head(images_BD)
        if labels is None:
            return {"logits": logits}
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

    def activation_checkpointing_enable(self, **options: Any) -> None:
        self.encoder.base.activation_checkpointing_enable(**options)
