"""A classifier that learns new classes task by task."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm
from transformers import TrainerCallback

from hf_nullspace.catalog import DEFAULT_CHECKPOINT, DEFAULT_METHOD, method_info
from hf_nullspace.classifier.card import render_card
from hf_nullspace.classifier.settings import (
    LEARNING_DEFAULTS,
    Hardware,
    ModelSettings,
    check_training,
    training_arguments,
    training_types,
    wants_compiling,
)
from hf_nullspace.classifier.storage import Manifest, SavedModel, read_model, write_model
from hf_nullspace.classifier.task_data import Data, TaskData
from hf_nullspace.data.cache import TrainingImages, decode
from hf_nullspace.data.columns import class_key
from hf_nullspace.data.images import ImageSource
from hf_nullspace.data.preprocessing import Preprocessing
from hf_nullspace.errors import require
from hf_nullspace.methods import create_method
from hf_nullspace.models.checkpoint import Checkpoint, fingerprint
from hf_nullspace.models.encoder import DualEncoder
from hf_nullspace.models.text_head import Head, TaskModel, class_prompt, extend_prompts, fixed_prompt_head
from hf_nullspace.runtime.distributed import barrier, rank
from hf_nullspace.runtime.stopwatch import Stopwatch
from hf_nullspace.settings import coerce, field_types, take
from hf_nullspace.training.task_trainer import TaskTrainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskReport:
    """What one call of `learn` did."""

    classes: list[str]
    num_images: int
    steps: int
    loss: float | None
    """The mean training loss."""
    seconds: dict[str, float]
    method: dict[str, Any]
    """The method's own account, such as the size of its bases."""


class ContinualClassifier:
    """A frozen CLIP or SigLIP, adapters, a head, and a method's memory of earlier tasks. It stores no image.

    Start one with `from_base` or `from_pretrained`.
    """

    def __init__(self, manifest: Manifest, encoder: DualEncoder, settings: dict[str, Any]) -> None:
        self.manifest, self.encoder, self.settings = manifest, encoder, settings
        self.hardware = Hardware(encoder.device, encoder.dtype)
        self.method = create_method(manifest.method, manifest.method_args)
        self.head: Head | None = None

    @classmethod
    def from_base(
        cls,
        model_name_or_path: str | os.PathLike[str] = DEFAULT_CHECKPOINT,
        method: str = DEFAULT_METHOD,
        method_args: Mapping[str, Any] | None = None,
        model_revision: str | None = None,
        **settings: Any,
    ) -> "ContinualClassifier":
        """Start a classifier with no classes.

        Args:
            settings: `prompt`, `adapter_*`, `min_crop_area` and any `TrainingArguments` field (docs/settings.md).
        """
        settings = coerce(settings, field_types(ModelSettings) | training_types())
        model_settings = take(ModelSettings, settings)
        settings = LEARNING_DEFAULTS | check_training(settings)
        learner = create_method(method, method_args)
        hardware = Hardware.choose(settings)

        checkpoint = Checkpoint.find(model_name_or_path, model_revision)
        preprocessing = Preprocessing.from_processor(checkpoint.load_image_processor())
        model = checkpoint.load_model()
        # The number format is the machine's choice, except that a model asked to run in float32 stays so.
        kept = [*LEARNING_DEFAULTS, *(["bf16"] if settings.get("bf16") is False else [])]
        manifest = Manifest(
            base_model=checkpoint,
            base_fingerprint=fingerprint(model),
            preprocessing=preprocessing,
            prompt=model_settings.prompt,
            method=method,
            method_args=asdict(learner.config),
            settings={key: settings[key] for key in kept},
            classes=[],
            prompts=[],
            tasks=[],
        )
        encoder = DualEncoder(model, model_settings.adapter(), hardware.device, hardware.dtype, settings["seed"])
        learner.before_task(encoder)  # a method that does not fit these adapters says so now
        return cls(manifest, encoder, settings)

    @classmethod
    def from_pretrained(
        cls, folder: str | os.PathLike[str], base_model: str | os.PathLike[str] | None = None, **settings: Any
    ) -> "ContinualClassifier":
        """Load a saved classifier, to predict or to go on learning.

        Args:
            base_model: Where the base model is now, if it has moved. Its weights must be the same.
            settings: Training settings that replace the saved ones until the classifier is loaded again.
        """
        saved = read_model(Path(folder).expanduser())
        manifest = saved.manifest
        stored = {key: manifest.settings[key] for key in (*LEARNING_DEFAULTS, "bf16") if key in manifest.settings}
        settings = LEARNING_DEFAULTS | check_training(stored | settings)
        hardware = Hardware.choose(settings)

        trained_on = manifest.base_model
        checkpoint = Checkpoint.find(base_model) if base_model else Checkpoint.find(**asdict(trained_on))
        model = checkpoint.load_model()
        require(
            fingerprint(model) == manifest.base_fingerprint,
            f"{folder} was trained on {trained_on.name_or_path} (fingerprint {manifest.base_fingerprint}), but the "
            f"weights now at {checkpoint.name_or_path} differ ({fingerprint(model)}).",
        )
        encoder = DualEncoder(model, saved.adapter_config, hardware.device, hardware.dtype, settings["seed"])
        encoder.load_adapter_state(saved.adapter)
        classifier = cls(replace(manifest, base_model=checkpoint), encoder, settings)
        classifier.method.load_state_dict(saved.memory)
        if manifest.classes:
            classifier.head = Head(saved.head["weight"].to(hardware.device), saved.head["bias"].to(hardware.device))
        return classifier

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Save to a new or empty folder, or over a saved model. A crash leaves the old model or the new one, whole."""
        if rank() == 0:
            head = {key: tensor.cpu() for key, tensor in self.head._asdict().items()} if self.head else {}
            adapter_config = self.encoder.adapter_config_for(self.manifest.base_model)
            saved = SavedModel(
                self.manifest, adapter_config, self.encoder.adapter_state(), head, self.method.state_dict()
            )
            write_model(Path(folder).expanduser(), saved, render_card(self.manifest))
        barrier()

    @property
    def classes(self) -> list[str]:
        """Class names by id."""
        return list(self.manifest.classes)

    @property
    def tasks(self) -> list[list[str]]:
        return [list(task) for task in self.manifest.tasks]

    def learn(
        self,
        data: Data,
        *,
        image_column: str | None = None,
        label_column: str | None = None,
        callbacks: Sequence[TrainerCallback] = (),
        **settings: Any,
    ) -> TaskReport:
        """Learn one task. If it fails or is interrupted, the classifier stays as it was.

        Args:
            data: A folder of class folders, a dataset id, a `Dataset`, or a `DatasetDict` whose `train` split is
                used. A class that the model has already gains the images.
            settings: Training settings for this task only.
        """
        fixed = [key for key in settings if key in (*Hardware.KEYS, *field_types(ModelSettings))]
        require(not fixed, f"{', '.join(fixed)} cannot change between tasks. Pass it when you load the classifier.")
        settings = self.settings | check_training(settings)
        task = TaskData.read(data, image_column, label_column)
        known = {class_key(name): name for name in self.classes}
        names = [known.get(class_key(name), name) for name in task.classes]
        added = [name for name in task.classes if class_key(name) not in known]
        after = replace(
            self.manifest, classes=self.classes + added, prompts=self._prompts_with(added), tasks=[*self.tasks, names]
        )

        adapter, memory = self.encoder.adapter_state(), self.method.state_dict()
        try:
            report = self._train(replace(task, classes=names), after, settings, callbacks)
            # An adapted text tower has moved the old classes' prompts too.
            head = self._text_head(after.prompts) if self.encoder.adapts_text else self.head_with(added)
        except BaseException:
            self.encoder.load_adapter_state(adapter)
            self.method.load_state_dict(memory)
            raise
        self.head, self.manifest = head, after
        return report

    def predict(self, images: Iterable[ImageSource] | ImageSource, top_k: int = 5) -> list[list[dict[str, Any]]]:
        """For each image, a path or a PIL image, its `top_k` classes, best first. Scores over all classes sum to 1."""
        require(self.classes, "The classifier has no classes yet. Call learn first.")
        require(top_k >= 1, f"top_k={top_k} must be at least 1.")
        sources = iter([images] if isinstance(images, str | os.PathLike | Image.Image | Mapping) else images)
        classes, head, predictions = self.classes, self.head_with([]), []
        while chunk := list(islice(sources, 512)):
            logits = self.logits(decode(chunk, self.manifest.preprocessing), head)
            scores, ids = logits.double().softmax(-1).topk(min(top_k, len(classes)))
            for row in zip(ids.tolist(), scores.tolist(), strict=True):
                predictions.append([{"label": classes[i], "score": score} for i, score in zip(*row, strict=True)])
        return predictions

    @torch.no_grad()
    def logits(self, pixels_BHWC: Tensor, head: Head, progress: bool = False) -> Tensor:
        """The logits of decoded images, on the CPU."""
        device = self.hardware.device
        # On a CPU a few images at a time are fastest: their activations stay in cache.
        size = self.settings.get("per_device_eval_batch_size", 4 if device.type == "cpu" else 256)
        self.encoder.eval()
        logits = torch.empty(len(pixels_BHWC), len(head.bias), device=device)
        starts = range(0, len(logits), size)
        for start in tqdm(starts, "Evaluating", unit="batch", leave=False, delay=1, disable=not progress):
            pixel_values = self.manifest.preprocessing(pixels_BHWC[start : start + size].to(device, non_blocking=True))
            logits[start : start + size] = head(self.encoder.embed_images(pixel_values))
        return logits.cpu()

    def head_with(self, unseen: Sequence[str]) -> Head:
        """The head of the classes by id, followed by classes that were not learned, which are scored by their names."""
        added = self._text_head(self._prompts_with(unseen)[-len(unseen) :]) if unseen else None
        return Head.join([head for head in (self.head, added) if head])

    def _train(
        self, task: TaskData, after: Manifest, settings: dict[str, Any], callbacks: Sequence[TrainerCallback]
    ) -> TaskReport:
        has_steps = settings["num_train_epochs"] > 0 or settings["max_steps"] > 0
        if not (method_info(self.manifest.method).trains and has_steps and len(after.classes) > 1):
            return TaskReport(task.classes, len(task.labels), steps=0, loss=None, seconds={}, method={})

        ids = {name: class_id for class_id, name in enumerate(after.classes)}
        candidates, labels = [after.prompts[ids[name]] for name in task.classes], task.labels
        if len(candidates) == 1:
            logger.warning("A task of one class has no loss of its own, so it is trained against all classes so far.")
            candidates, labels = after.prompts, labels + ids[task.classes[0]]

        stopwatch, preprocessing = Stopwatch(), self.manifest.preprocessing
        with TemporaryDirectory() as scratch:
            args = training_arguments({"output_dir": scratch} | settings, self.hardware, len(self.manifest.tasks))
            with stopwatch.measure("train"):
                pixels = decode(task.images, preprocessing, progress=not args.disable_tqdm and rank() == 0)
            if wants_compiling(settings, self.hardware, len(labels)):
                self.encoder.compile_layers(settings.get("torch_compile_backend"), settings.get("torch_compile_mode"))
            # Loader workers cannot use the GPU.
            device = torch.device("cpu") if args.dataloader_num_workers else self.hardware.device
            trainer = TaskTrainer(
                TaskModel(self.encoder, self._tokenize(candidates)),
                args,
                data_collator=TrainingImages.collate,
                train_dataset=TrainingImages(pixels, labels, preprocessing, settings["min_crop_area"], device),
                callbacks=list(callbacks),
                method=self.method,
            )
            trainer.stopwatch = stopwatch
            output = trainer.train()
        seconds, summary = dict(stopwatch.seconds), self.method.summary()
        return TaskReport(task.classes, len(labels), output.global_step, output.training_loss, seconds, summary)

    def _prompts_with(self, names: Sequence[str]) -> list[str]:
        added = [class_prompt(self.manifest.prompt, name) for name in names]
        return extend_prompts(self.manifest.prompts, added, self._tokenize)

    def _text_head(self, prompts: list[str]) -> Head:
        return fixed_prompt_head(self.encoder, self._tokenize(prompts))

    def _tokenize(self, prompts: list[str]) -> Tensor:
        return self.encoder.tokenize(self._tokenizer, prompts)

    @cached_property
    def _tokenizer(self) -> Any:
        return self.manifest.base_model.load_tokenizer()
