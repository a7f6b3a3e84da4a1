"""One task of a classifier, as its method sees it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from hf_nullspace.catalog import method_info
from hf_nullspace.classifier.settings import Hardware, task_seed, training_arguments, wants_compiling
from hf_nullspace.classifier.state import ModelState
from hf_nullspace.data.cache import TrainingImages, decode, keep_near
from hf_nullspace.data.images import ImageSource
from hf_nullspace.methods.base import Method
from hf_nullspace.methods.probe import Probe
from hf_nullspace.models.encoder import Encoder
from hf_nullspace.models.head import Head
from hf_nullspace.models.task_model import TaskModel
from hf_nullspace.models.text_head import fixed_prompt_head
from hf_nullspace.runtime.distributed import own_share, rank, total
from hf_nullspace.runtime.stopwatch import Stopwatch
from hf_nullspace.training.task_trainer import TaskTrainer


class ImageLesson:
    """Implements `hf_nullspace.methods.lesson.Lesson`, which documents the methods.

    Args:
        state: As before the task, but with the task's classes and prompts already in its manifest.
        embed: Turns decoded images into embeddings.
        scratch: `Trainer` wants a folder, though it saves nothing.
    """

    def __init__(
        self,
        encoder: Encoder,
        method: Method,
        state: ModelState,
        images: Sequence[ImageSource],
        labels: Tensor,
        settings: dict[str, Any],
        callbacks: Sequence[TrainerCallback],
        embed: Callable[..., Tensor],
        scratch: Path,
    ) -> None:
        manifest = state.manifest
        self.encoder, self.method, self.manifest, self.labels = encoder, method, manifest, labels
        self.settings: dict[str, Any] = {"output_dir": str(scratch), **settings}
        self.callbacks, self._embed = callbacks, embed
        self.model: nn.Module = encoder
        self.hardware = Hardware(encoder.device, encoder.dtype)
        self.index, self.num_classes = len(manifest.tasks) - 1, len(manifest.classes)
        has_steps = settings["num_train_epochs"] > 0 or settings["max_steps"] > 0
        self.can_train = method_info(manifest.method).trains and has_steps and self.num_classes > 1
        self.stopwatch = Stopwatch()
        self.training: dict[str, Any] = {"steps": 0, "batch_size": None, "loss": None}
        self._progress = rank() == 0 and not settings.get("disable_tqdm")
        self._text_head = method.prompt_head(Head(**state.head)) if state.head and encoder.has_text else None
        training_arguments(self.settings, self.hardware)  # a mistake shows before the images are read
        with self.stopwatch.measure("train"):
            self.pixels = keep_near(decode(images, manifest.preprocessing, self._progress), encoder.device)
        if wants_compiling(settings, self.hardware, len(labels)):
            encoder.compile_layers(settings.get("torch_compile_backend"), settings.get("torch_compile_mode"))

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(task_seed(self.settings["seed"], self.index))

    def embed(self, rows: Tensor) -> Tensor:
        own = torch.tensor(own_share(range(len(rows))), dtype=torch.long)
        part_BD = self._embed(self.pixels, rows[own], self._progress)
        return total(part_BD.new_zeros(len(rows), part_BD.shape[1]).index_copy(0, own.to(part_BD.device), part_BD))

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
        args = training_arguments(self.settings, self.hardware, self.index, len(rows))
        targets: Head | Tensor
        if head is None and self.encoder.adapts_text:
            targets = self.encoder.tokenize([self.manifest.prompts[class_id] for class_id in classes.tolist()])
        else:
            targets = Head(*(part[classes] for part in head or self.text_head() or ())).to(self.encoder.device)

        device = torch.device("cpu") if args.dataloader_num_workers else self.encoder.device  # workers have no GPU
        labels = torch.searchsorted(classes, self.labels)
        data = TrainingImages(self.pixels, labels, self.manifest.preprocessing, self.settings["min_crop_area"], device)
        trainer = TaskTrainer(
            TaskModel(self.encoder, targets),
            args,
            data_collator=TrainingImages.collate,
            train_dataset=torch.utils.data.Subset(data, rows.tolist()),
            callbacks=list(self.callbacks),
            method=self.method,
        )
        self._before = self.encoder.adapter_state()
        with self.stopwatch.measure("train"):
            output = trainer.train()
        self._trained = self.encoder.adapter_state()
        self.training = {"steps": output.global_step, "batch_size": args.train_batch_size, "loss": output.training_loss}
        return trainer.probe()

    def keep(self, share: float) -> None:
        self.encoder.load_adapter_state(
            {name: old.lerp(self._trained[name], share) for name, old in self._before.items()}
        )

    def timed(self) -> AbstractContextManager[None]:
        return self.stopwatch.measure("memory")
