"""One task of a classifier whose backbone stays frozen, as its method sees it."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_nullspace.classifier.features import FrozenFeatures
from hf_nullspace.classifier.lesson import ImageLesson
from hf_nullspace.classifier.scoring import Scorer
from hf_nullspace.classifier.settings import Hardware, training_arguments
from hf_nullspace.data.cache import TrainingImages
from hf_nullspace.errors import require
from hf_nullspace.models.head import Head
from hf_nullspace.models.text_head import class_prompt, extend_prompts, text_head
from hf_nullspace.runtime.distributed import from_main, own_share, total
from hf_nullspace.training.task_trainer import TaskTrainer


class FeatureLesson(ImageLesson):
    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.settings["validation_share"], f"{self.manifest.method} has no use for validation_share.")
        self.features = FrozenFeatures(self.scorer, bool(self.settings.get("feature_cache")), self.progress)
        self._embedded: dict[bool, Tensor] = {}
        self._stages = 0

    def image_features(self, flipped: bool = False) -> Tensor:
        rows = list(own_share(range(len(self.labels))))
        with self.timed():
            z_ND = torch.zeros(len(self.labels), self.scorer.encoder.embedding_size)
            z_ND[rows] = self.features.images(self.images, rows, flipped)
            self._embedded[flipped] = total(z_ND)
        return self._embedded[flipped]

    def logits(self, learned: Scorer, rows: Tensor, tasks: Tensor | None) -> Tensor:
        return learned.scores(self._embedded[False][rows])

    def text_features(self, templates: list[str]) -> Tensor:
        first, tokenize = int(self.labels.min()), self.features.encoder.tokenize
        prompts = [[class_prompt(template, name) for name in self.manifest.classes] for template in templates]
        with self.timed():
            parts = [self.features.texts(extend_prompts(p[:first], p[first:], tokenize)[first:]) for p in prompts]
        return from_main(torch.stack(parts, 1))

    def head(self) -> Head:
        with self.timed(), torch.no_grad():
            e_CD = self.features.texts(self.manifest.prompts).to(self.hardware.device)
            return from_main(text_head(self.features.encoder, e_CD).to("cpu"))

    def logit_scale(self) -> float:
        return float(self.features.encoder.base.logit_scale.exp())

    def seed(self) -> None:
        torch.manual_seed(self.task_seed)

    def fit(self, model: nn.Module, features: Tensor, labels: Tensor, rate: float = 1, **settings: Any) -> None:
        if not self.can_train:
            return
        settings = self.settings | settings | {"learning_rate": rate * self.settings["learning_rate"]}
        # The heads are small, and a logit scale of 100 would magnify 16-bit rounding.
        args = training_arguments(settings, Hardware(self.hardware.device, torch.float32), self.index, len(labels))
        args.seed += self._stages
        data = _Rows({"features": features, "labels": labels}, "cpu" if args.dataloader_num_workers else args.device)
        trainer = _FeatureTrainer(
            model, args, TrainingImages.collate, data, callbacks=list(self.callbacks), method=self.method
        )
        with self.stopwatch.measure("train"):
            output = trainer.train()
        model.cpu().eval()
        self._stages += 1
        steps, loss = self.training["steps"] + output.global_step, self.training["loss"] or output.training_loss
        self.training = {"steps": steps, "batch_size": args.train_batch_size, "loss": loss}


class _FeatureTrainer(TaskTrainer):
    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        """These methods' own code spares no parameter its weight decay."""
        return [name for name, _ in model.named_parameters()]


class _Rows(torch.utils.data.Dataset):
    """Answers a batch of indices with a finished batch."""

    def __init__(self, columns: dict[str, Tensor], device: torch.device | str) -> None:
        self.columns = {key: tensor.to(device) for key, tensor in columns.items()}

    def __len__(self) -> int:
        return len(self.columns["labels"])

    def __getitems__(self, indices: list[int]) -> dict[str, Tensor]:
        return {key: tensor[indices] for key, tensor in self.columns.items()}
