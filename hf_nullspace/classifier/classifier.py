"""A classifier that learns new classes task by task."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from hf_nullspace.catalog import DEFAULT_CHECKPOINT, DEFAULT_METHOD, method_info
from hf_nullspace.classifier.hub import push_model
from hf_nullspace.classifier.report import TaskReport, tally
from hf_nullspace.classifier.settings import (
    LEARNING_DEFAULTS,
    Hardware,
    ModelSettings,
    check_training,
    require_fitting_base,
    training_types,
)
from hf_nullspace.classifier.state import Manifest, ModelState, Result
from hf_nullspace.classifier.storage import open_model, write_model
from hf_nullspace.data.cache import chunks, decode_fitted, unreadable_message
from hf_nullspace.data.images import ImageSource, describe
from hf_nullspace.data.preprocessing import Preprocessing
from hf_nullspace.errors import require
from hf_nullspace.methods import create_method
from hf_nullspace.models.checkpoint import Checkpoint, fingerprint, load_verified
from hf_nullspace.models.encoder import Encoder
from hf_nullspace.models.head import Head
from hf_nullspace.models.text_head import class_prompt, extend_prompts, fixed_prompt_head
from hf_nullspace.runtime.distributed import barrier, rank
from hf_nullspace.settings import coerce, field_types, take

if TYPE_CHECKING:
    from transformers import TrainerCallback

    from hf_nullspace.classifier.task_data import Data, TaskData

Prediction = list[dict[str, Any]]


class ContinualClassifier:
    """A frozen backbone, adapters, a head, and a method's memory of earlier tasks. It stores no image.

    Start one with `from_base` or `from_pretrained`.
    """

    state: ModelState

    def __init__(self, encoder: Encoder, state: ModelState, settings: dict[str, Any]) -> None:
        self.encoder, self.settings = encoder, settings
        self._previous: ModelState | None = None
        self._set(state)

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
        settings = coerce({**method_info(method).defaults, **settings}, field_types(ModelSettings) | training_types())
        model_settings = take(ModelSettings, settings)
        settings = LEARNING_DEFAULTS | check_training(settings)
        learner = create_method(method, method_args)
        hardware = Hardware.choose(settings)

        checkpoint = Checkpoint.find(model_name_or_path, model_revision)
        require_fitting_base(method, checkpoint)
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
        )
        encoder = Encoder(
            checkpoint, model, model_settings.adapter(), hardware.device, hardware.dtype, settings["seed"]
        )
        learner.before_task(encoder)  # a method that does not fit these adapters says so now
        state = ModelState(manifest, encoder.adapter_config, encoder.adapter_state(), {}, learner.state_dict)
        return cls(encoder, state, settings)

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        revision: str | None = None,
        base_model: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> "ContinualClassifier":
        """Load a classifier from a folder or a Hub id, to predict or to go on learning.

        Args:
            base_model: Where the base model is now, if it has moved. Its weights must be the same.
            settings: Training settings that replace the saved ones until the classifier is loaded again.
        """
        state = open_model(source, revision)
        manifest = state.manifest
        stored = {key: manifest.settings[key] for key in (*LEARNING_DEFAULTS, "bf16") if key in manifest.settings}
        settings = LEARNING_DEFAULTS | check_training(stored | settings)
        hardware = Hardware.choose(settings)
        checkpoint = Checkpoint.find(base_model) if base_model else manifest.base_model
        model = load_verified(checkpoint, manifest.base_model, manifest.base_fingerprint)
        encoder = Encoder(checkpoint, model, state.adapter_config, hardware.device, hardware.dtype, settings["seed"])
        return cls(encoder, replace(state, manifest=replace(manifest, base_model=checkpoint)), settings)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Save to a new or empty folder, or over a saved model. A crash leaves the old model or the new one, whole."""
        if rank() == 0:
            write_model(Path(folder).expanduser(), self.state)
        barrier()

    def push_to_hub(
        self, repo_id: str, private: bool = True, include_base: bool = False, token: str | None = None
    ) -> str:
        """Upload the model and its card, and return the commit's URL.

        Args:
            include_base: A base model that is not a Hub repository is uploaded too. A public upload needs this leave.
        """
        return push_model(self.state, repo_id, private, include_base, token)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `transformers.pipeline("image-classification")` runs without this package."""
        from hf_nullspace.classifier.export import export_model

        export_model(self.state, folder)

    @property
    def manifest(self) -> Manifest:
        return self.state.manifest

    @property
    def classes(self) -> list[str]:
        """Class names by id."""
        return list(self.manifest.classes)

    @property
    def tasks(self) -> list[list[str]]:
        return [list(task) for task in self.manifest.tasks]

    def info(self) -> dict[str, Any]:
        return self.state.info()

    def rename_class(self, old: str, new: str) -> None:
        self._change(self.state.renamed(old, new))

    def remove_class(self, name: str) -> None:
        self._change(self.state.without_class(name))

    def undo(self) -> None:
        """Go back to the state before this object's last `learn`, `rename_class` or `remove_class`."""
        require(self._previous, "This classifier has no change to undo. For a saved one, use undo_last_change(folder).")
        self._set(self._previous or self.state)
        self._previous = None

    def learn(
        self,
        data: "Data",
        *,
        eval_data: "Data | None" = None,
        image_column: str | None = None,
        label_column: str | None = None,
        callbacks: Sequence["TrainerCallback"] = (),
        assess: bool = True,
        **settings: Any,
    ) -> TaskReport:
        """Learn one task. If it fails or is interrupted, the classifier stays as it was.

        Args:
            data: A folder of class folders, a dataset id, a `Dataset`, or a `DatasetDict` whose `train` split is
                used. A class that the model has already gains the images.
            eval_data: Other labelled images, on which the effect on old classes is measured.
            assess: False spares a method that holds no images out one more pass for the report's accuracy.
            settings: Training settings for this task only.
        """
        from hf_nullspace.classifier.learning import learn_task
        from hf_nullspace.classifier.task_data import TaskData

        fixed = [key for key in settings if key in (*Hardware.KEYS, *field_types(ModelSettings))]
        require(not fixed, f"{', '.join(fixed)} cannot change between tasks. Pass it when you load the classifier.")
        settings = self.settings | check_training(settings)
        task = TaskData.read(data, image_column, label_column)
        test = None if eval_data is None else TaskData.read(eval_data, image_column, label_column, test=True)

        start, old = self.state, set(self.classes)
        before = [pair for pair in self._pairs(test) if pair[0] in old] if test and old else []
        try:
            state, report = learn_task(self, task, settings, callbacks, assess)
            self._set(state)
            if test:
                after = self._pairs(test)
                result = tally(after, self.tasks)
                self.state = state.with_result(Result(test.name, result["accuracy"], len(after)))
                if before:
                    old_ones = {"before": before, "after": [pair for pair in after if pair[0] in old]}
                    measured = {when: tally(pairs, [])["accuracy"] for when, pairs in old_ones.items()}
                    report = replace(report, old_classes=measured | {"measured": True})
                report = replace(report, evaluation=result)
        except BaseException:
            self._set(start)
            raise
        self._previous = start
        return report

    def predict(self, images: Iterable[ImageSource] | ImageSource, top_k: int = 5) -> list[Prediction]:
        """For each image, a path or a PIL image, its `top_k` classes, best first. Scores over all classes sum to 1."""
        sources = [images] if isinstance(images, str | os.PathLike | Image.Image | Mapping) else images
        predictions, faults = [], []
        for index, (source, answer) in enumerate(self.predict_each(sources, top_k)):
            if isinstance(answer, str):
                faults.append(f"{describe(source, index)}: {answer}")
            else:
                predictions.append(answer)
        require(not faults, unreadable_message(faults))
        return predictions

    def predict_each(
        self, images: Iterable[ImageSource], top_k: int = 5
    ) -> Iterator[tuple[ImageSource, Prediction | str]]:
        """`predict` in constant memory. It yields each image with its classes, or with why it cannot be read."""
        require(self.classes, "The classifier has no classes yet. Call learn first.")
        require(top_k >= 1, f"top_k={top_k} must be at least 1.")
        classes, head = self.classes, self.head_with([])
        for chunk in chunks(images):
            pixels, faults = decode_fitted(chunk, self.manifest.preprocessing)
            scores, ids = head(self.embed(pixels)).cpu().double().softmax(-1).topk(min(top_k, len(classes)))
            for index, (source, *row) in enumerate(zip(chunk, ids.tolist(), scores.tolist(), strict=True)):
                yield (
                    source,
                    faults.get(index) or [{"label": classes[i], "score": p} for i, p in zip(*row, strict=True)],
                )

    def evaluate(
        self, data: "Data", image_column: str | None = None, label_column: str | None = None
    ) -> dict[str, Any]:
        """The accuracy overall, per class and per task, in per cent. Images of unknown classes count as wrong.

        Args:
            data: As for `learn`, but of several splits the test split is used.
        """
        from hf_nullspace.classifier.task_data import TaskData

        return tally(self._pairs(TaskData.read(data, image_column, label_column, test=True)), self.tasks)

    @torch.no_grad()
    def embed(self, pixels_BHWC: Tensor, rows: Tensor | None = None, progress: bool = False) -> Tensor:
        """The unit embeddings of decoded images, or of some rows of them, on the model's device."""
        device, preprocessing = self.encoder.device, self.manifest.preprocessing
        # On a CPU a few images at a time are fastest: their activations stay in cache.
        size = self.settings.get("per_device_eval_batch_size", 4 if device.type == "cpu" else 256)
        rows = (torch.arange(len(pixels_BHWC)) if rows is None else rows).to(pixels_BHWC.device)
        self.encoder.eval()
        z_BD = torch.empty(len(rows), self.encoder.embedding_size, device=device)
        for start in tqdm(
            range(0, len(rows), size), "Embedding", unit="batch", leave=False, delay=1, disable=not progress
        ):
            batch = pixels_BHWC[rows[start : start + size]].to(device, non_blocking=True)
            z_BD[start : start + size] = self.encoder.embed_images(preprocessing(batch))
        return z_BD

    def head_with(self, unseen: Sequence[str]) -> Head:
        """The head of the classes by id, followed by classes that were not learned, which are scored by their names."""
        heads = [Head(**self.state.head).to(self.encoder.device)] if self.state.head else []
        if unseen:
            prompts = self.prompts_with(unseen)[-len(unseen) :]
            heads.append(fixed_prompt_head(self.encoder, self.encoder.tokenize(prompts)))
        return Head.join(heads)

    def prompts_with(self, names: Sequence[str]) -> list[str]:
        prompts, added = self.manifest.prompts, [class_prompt(self.manifest.prompt, name) for name in names]
        return extend_prompts(prompts, added, self.encoder.tokenize) if self.encoder.has_text else prompts + added

    def _pairs(self, test: "TaskData") -> list[tuple[str, str]]:
        """Each image's true and predicted class."""
        names, hidden = test.names_in(self.classes), rank() > 0 or self.settings.get("disable_tqdm")
        images = tqdm(test.images, "Evaluating", unit="image", leave=False, delay=1, disable=bool(hidden))
        best = self.predict(images, top_k=1)
        return [(names[label], row[0]["label"]) for label, row in zip(test.labels.tolist(), best, strict=True)]

    def _set(self, state: ModelState) -> None:
        self.encoder.load_adapter_state(state.adapter)
        self.state = state

    def _change(self, state: ModelState) -> None:
        self._previous = self.state
        self._set(state)
