"""One task of a classifier on a pretrained backbone, as its method sees it."""

import torch
from torch import Tensor

from hf_nullspace.classifier.lesson import ImageLesson
from hf_nullspace.classifier.settings import wants_compiling
from hf_nullspace.methods.probe import Probe
from hf_nullspace.models.encoder import Encoder
from hf_nullspace.models.head import Head
from hf_nullspace.models.task_model import TaskModel
from hf_nullspace.models.text_head import fixed_prompt_head
from hf_nullspace.runtime.distributed import own_share, total
from hf_nullspace.training.task_trainer import TaskTrainer


class AdapterLesson(ImageLesson):
    def __post_init__(self) -> None:
        super().__post_init__()
        encoder, head, settings = self.scorer.encoder, self.scorer.state.head, self.settings
        assert isinstance(encoder, Encoder)
        self.encoder, self.embedding_size = encoder, encoder.embedding_size
        self._text_head = self.method.prompt_head(Head(**head)) if head and encoder.has_text else None
        if wants_compiling(settings, self.hardware, len(self.labels)):
            encoder.compile_layers(settings.get("torch_compile_backend"), settings.get("torch_compile_mode"))

    def embed(self, rows: Tensor) -> Tensor:
        own = torch.tensor(own_share(range(len(rows))), dtype=torch.long)
        part_BD = torch.nn.functional.normalize(self.scorer.features(self.pixels, rows[own], self.progress), dim=-1)
        return total(part_BD.new_zeros(len(rows), part_BD.shape[1]).index_copy(0, own.to(part_BD.device), part_BD))

    def head(self) -> Head:
        head = self.text_head()
        assert head, "The catalog keeps methods that score by text away from models with no text tower."
        return head

    def text_head(self) -> Head | None:
        # An adapted text tower moves every prompt. A frozen one encodes each just once.
        known = [self._text_head] if self._text_head and not self.encoder.adapts_text else []
        missing = self.manifest.prompts[sum(len(head.bias) for head in known) :]
        if missing and self.encoder.has_text:
            self._text_head = Head.join(
                [*known, fixed_prompt_head(self.encoder, self.encoder.tokenize(missing)).to("cpu")]
            )
        return self._text_head

    def train(self, rows: Tensor, classes: Tensor, head: Head | None = None) -> Probe:
        targets: Head | Tensor
        if head is None and self.encoder.adapts_text:
            targets = self.encoder.tokenize([self.manifest.prompts[class_id] for class_id in classes.tolist()])
        else:
            targets = Head(*(part[classes] for part in head or self.head())).to(self.encoder.device)
        self._before = self.encoder.weights()
        probe = self._fit(TaskTrainer, TaskModel(self.encoder, targets), rows, torch.searchsorted(classes, self.labels))
        self._trained = self.encoder.weights()
        return probe

    def keep(self, share: float) -> None:
        self.encoder.load_weights({name: old.lerp(self._trained[name], share) for name, old in self._before.items()})
