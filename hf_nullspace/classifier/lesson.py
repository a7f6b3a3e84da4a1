"""What a classifier's task is like on any backbone: its images, its seed, and one run of the trainer."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset
from transformers import TrainerCallback

from hf_nullspace.catalog import method_info
from hf_nullspace.classifier.scoring import Scorer
from hf_nullspace.classifier.settings import Hardware, task_seed, training_arguments
from hf_nullspace.data.cache import TrainingImages, decode, keep_near
from hf_nullspace.data.images import ImageSource
from hf_nullspace.methods.base import Method
from hf_nullspace.methods.probe import Probe
from hf_nullspace.runtime.allocator import reusing_freed_memory
from hf_nullspace.runtime.distributed import rank
from hf_nullspace.runtime.stopwatch import Stopwatch
from hf_nullspace.training.plateau import Plateau
from hf_nullspace.training.task_trainer import TaskTrainer


@dataclass
class ImageLesson:
    """Its subclasses implement `hf_nullspace.methods.lesson.Lesson`, which documents the methods."""

    scorer: Scorer
    """Its state is that before the task, but with the task's classes and prompts already in the manifest."""
    method: Method
    index: int
    images: Sequence[ImageSource]
    labels: Tensor
    settings: dict[str, Any]
    """With an `output_dir`: `Trainer` wants one, though it saves nothing."""
    callbacks: Sequence[TrainerCallback]

    def __post_init__(self) -> None:
        settings, encoder = self.settings, self.scorer.encoder
        self.model: nn.Module = encoder
        self.manifest = self.scorer.state.manifest
        self.hardware = Hardware(encoder.device, encoder.dtype)
        self.num_classes = len(self.manifest.classes)
        has_steps = settings["num_train_epochs"] > 0 or settings["max_steps"] > 0
        self.can_train = method_info(self.manifest.method).trains and has_steps and self.num_classes > 1
        self.task_seed = task_seed(settings["seed"], self.index)
        self.stopwatch = Stopwatch()
        self.training: dict[str, Any] = {"steps": 0, "batch_size": None, "loss": None}
        self.progress = rank() == 0 and not settings.get("disable_tqdm")
        training_arguments(settings, self.hardware)  # a mistake shows before the images are read

    @cached_property
    def pixels(self) -> Tensor:
        return keep_near(decode(self.images, self.manifest.preprocessing, self.progress), self.hardware.device)

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.task_seed)

    def timed(self) -> AbstractContextManager[None]:
        return self.stopwatch.measure("memory")

    def logits(self, learned: Scorer, rows: Tensor, tasks: Tensor | None) -> Tensor:
        """Of some of the task's images, under the state that the task has led to."""
        return learned.logits(self.pixels[rows], tasks)

    def _fit(self, trainer_class: type[TaskTrainer], model: nn.Module, rows: Tensor, labels: Tensor) -> Probe:
        """Train on these rows, less those that the settings set aside for validation."""
        settings = self.settings
        # The papers' split: it depends on the order of the images alone, and not on the seed.
        order = torch.from_numpy(np.random.RandomState(0).permutation(len(rows)))
        count = int(settings["validation_share"] * len(rows))
        count = count if 2 <= count <= len(rows) - 2 else 0
        validation, rows = rows[order[:count]], rows[order[count:].sort().values]

        args = training_arguments(settings, self.hardware, self.index, len(rows))
        device = torch.device("cpu") if args.dataloader_num_workers else self.hardware.device  # workers have no GPU
        with self.stopwatch.measure("train"), reusing_freed_memory():
            data, plain = (
                TrainingImages(self.pixels, labels, self.manifest.preprocessing, min_crop_area, device)
                for min_crop_area in (settings["min_crop_area"], 1)
            )
            trainer = trainer_class(
                model,
                args,
                data_collator=TrainingImages.collate,
                train_dataset=Subset(data, rows.tolist()),
                callbacks=list(self.callbacks),
                method=self.method,
            )
            if count:
                schedule = (settings[key] for key in ("patience", "lr_factor", "min_learning_rate"))
                trainer.add_callback(Plateau(lambda: trainer.mean_loss(plain, validation), *schedule))
            output = trainer.train()
        self.training = {"steps": output.global_step, "batch_size": args.train_batch_size, "loss": output.training_loss}
        return trainer.probe()
