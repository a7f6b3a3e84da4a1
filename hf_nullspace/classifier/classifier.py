"""A classifier that learns new classes task by task."""

import os
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from tqdm.auto import tqdm

from hf_nullspace.catalog import DEFAULT_CHECKPOINT, DEFAULT_METHOD, method_info, with_defaults
from hf_nullspace.classifier.hub import push_model
from hf_nullspace.classifier.report import TaskReport, tally
from hf_nullspace.classifier.scoring import Scorer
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
from hf_nullspace.data.images import ImageSource, describe, each_image
from hf_nullspace.data.preprocessing import Preprocessing
from hf_nullspace.errors import UsageError, require
from hf_nullspace.methods import create_method
from hf_nullspace.models.adapter import NullSpaceAdapterConfig
from hf_nullspace.models.checkpoint import Checkpoint, fingerprint, load_verified
from hf_nullspace.models.conv_encoder import ConvEncoder
from hf_nullspace.models.conv_net import ConvNetConfig
from hf_nullspace.models.encoder import Encoder
from hf_nullspace.runtime.distributed import barrier, rank
from hf_nullspace.runtime.memory import short_of_memory
from hf_nullspace.settings import coerce, field_types, take

if TYPE_CHECKING:
    from transformers import TrainerCallback

    from hf_nullspace.classifier.task_data import TaskData
    from hf_nullspace.data.sources import Data

Prediction = list[dict[str, Any]]


class ContinualClassifier:
    """A frozen backbone with adapters, or a conv net; a head; and a method's memory of earlier tasks.

    Start one with `from_base` or `from_pretrained`.
    """

    state: ModelState

    def __init__(self, encoder: Encoder | ConvEncoder, state: ModelState, settings: dict[str, Any]) -> None:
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
        given = with_defaults(method, model_name_or_path, settings | {"method_args": method_args})
        learner = create_method(method, given.pop("method_args"))
        settings = coerce(given, field_types(ModelSettings) | training_types())
        model_settings = take(ModelSettings, settings)
        settings = LEARNING_DEFAULTS | check_training(settings)
        hardware = Hardware.choose(settings)

        checkpoint = Checkpoint.find(model_name_or_path, model_revision)
        require_fitting_base(method, checkpoint, asdict(learner.config) | settings)
        config = model_settings.network(checkpoint, method)
        preprocessing = Preprocessing.from_processor(checkpoint.load_image_processor())
        if method_info(method).squashes_images:
            preprocessing = replace(preprocessing, resize=preprocessing.size)
        model = None if checkpoint.is_conv else checkpoint.load_model()
        # The number format is the machine's choice, except that a model asked to run in float32 stays so.
        kept = [*LEARNING_DEFAULTS, *(["bf16"] if settings.get("bf16") is False else [])]
        manifest = Manifest(
            base_model=checkpoint,
            base_fingerprint="" if model is None else fingerprint(model),
            preprocessing=preprocessing,
            prompt=model_settings.prompt,
            method=method,
            method_args=asdict(learner.config),
            settings={key: settings[key] for key in kept},
            head_depth=model_settings.head_depth,
        )
        encoder = _encoder(checkpoint, model, config, hardware, settings["seed"])
        learner.before_task(encoder)  # a method that does not fit these adapters says so now
        learner.release()
        state = ModelState(manifest, encoder.config, encoder.weights(), {}, learner.state_dict)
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
        state = state.with_base(base_model)
        base = state.manifest.base_model
        model = None if base.is_conv else load_verified(base, manifest.base_model, manifest.base_fingerprint)
        encoder = _encoder(base, model, state.config, hardware, settings["seed"])
        classifier = cls(encoder, state, settings)
        classifier.scorer.require_fitting()
        return classifier

    def save_pretrained(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Save to a new or empty folder, or over the model that this object read or saved there, if it has not changed.

        A crash leaves the old model or the new one, whole.

        Args:
            overwrite: Replace any other saved model too. `undo` brings it back.
        """
        if rank() == 0:
            write_model(Path(folder).expanduser(), self.state, overwrite)
        barrier()

    def push_to_hub(
        self,
        repo_id: str,
        private: bool = True,
        include_base: bool = False,
        token: str | None = None,
        include_images: bool = False,
        force: bool = False,
    ) -> str:
        """Upload the model and its card, and return the commit's URL.

        Args:
            include_base: A base model that is not a Hub repository is uploaded too. A public upload needs this leave.
            include_images: Upload the images that a replay method stores, without which it cannot go on learning.
            force: Replace even a model that this one does not come from.
        """
        return push_model(self.state, repo_id, private, include_base, token, include_images, force)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `transformers.pipeline("image-classification")` runs without this package."""
        from hf_nullspace.classifier.export import export_model

        export_model(self.state, folder)

    @property
    def manifest(self) -> Manifest:
        return self.state.manifest

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.encoder, self.state, self.settings.get("per_device_eval_batch_size"))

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
        if self._previous is None:
            raise UsageError("This classifier has no change to undo. For a saved one, use undo_last_change(folder).")
        self._set(self._previous)
        self._previous = None

    def learn(
        self,
        data: "Data | TaskData",
        *,
        eval_data: "Data | None" = None,
        callbacks: Sequence["TrainerCallback"] = (),
        assess: bool = True,
        heads: Sequence[int] | None = None,
        **settings: Any,
    ) -> TaskReport:
        """Learn one task. If it fails or is interrupted, the classifier stays as it was.

        Args:
            data: A folder of class folders, a dataset id, a `Dataset`, or a `DatasetDict` whose `train` split is
                used. A class that the model has already gains the images.
            eval_data: Other labelled images, on which the effect on old classes is measured.
            assess: False spares a method that holds no images out one more pass for the report's accuracy.
            heads: For `multitask` on a conv net, the numbers of classes of several tasks that the data holds in order.
            settings: Training settings for this task only, and how to read the data, such as `label_column`.
        """
        from hf_nullspace.classifier.learning import learn_task
        from hf_nullspace.classifier.task_data import TaskData
        from hf_nullspace.data.reading import Reading

        reading = take(Reading, settings)
        fixed = [key for key in settings if key in (*Hardware.KEYS, *field_types(ModelSettings))]
        require(not fixed, f"{', '.join(fixed)} cannot change between tasks. Pass it when you load the classifier.")
        settings = self.settings | check_training(settings)
        task = TaskData.read(data, reading)
        test = None if eval_data is None else task.read_evaluation_data(eval_data, reading)

        start, old = self.state, set(self.classes)
        before = self._pairs(test, old) if test else []
        try:
            state, report = learn_task(self.scorer, task, settings, callbacks, assess, heads)
            self._set(state)
            report = replace(report, data=[*task.found, *(test.found if test else ())])
            if test:
                after = self._pairs(test)
                result = tally(after, self.tasks)
                if test.held_out:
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

    def predict(
        self, images: Iterable[ImageSource] | ImageSource, top_k: int = 5, task: int | None = None
    ) -> list[Prediction]:
        """For each image, its `top_k` classes, best first. Scores over all classes sum to 1.

        Args:
            images: Paths, PIL images, open files, arrays or tensors; one, or several.
            task: For a conv net, the images' task, as an index into `tasks`. Only its classes are candidates.
        """
        predictions, faults = [], []
        for index, (source, answer) in enumerate(self.predict_each(images, top_k, task)):
            if isinstance(answer, str):
                faults.append(f"{describe(source, index)}: {answer}")
            else:
                predictions.append(answer)
        require(not faults, unreadable_message(faults))
        return predictions

    def predict_each(
        self, images: Iterable[ImageSource] | ImageSource, top_k: int = 5, task: int | None = None
    ) -> Iterator[tuple[ImageSource, Prediction | str]]:
        """`predict` in constant memory. It yields each image with its classes, or with why it cannot be read."""
        require(self.classes, "The classifier has no classes yet. Call learn first.")
        require(top_k >= 1, f"top_k={top_k} must be at least 1.")
        classes, scorer, top_k = self.classes, self.scorer, min(top_k, self._candidates(task))
        for chunk in chunks(each_image(images)):
            pixels, faults = decode_fitted(chunk, self.manifest.preprocessing)
            tasks = None if task is None else torch.full((len(chunk),), task)
            scores, ids = scorer.logits(pixels, tasks).double().softmax(-1).topk(top_k)
            for index, (source, *row) in enumerate(zip(chunk, ids.tolist(), scores.tolist(), strict=True)):
                yield (
                    source,
                    faults.get(index) or [{"label": classes[i], "score": p} for i, p in zip(*row, strict=True)],
                )

    def evaluate(
        self, data: "Data", image_column: str | None = None, label_column: str | None = None, **reading: Any
    ) -> dict[str, Any]:
        """The accuracy overall, per class and per task, in per cent. Images of unknown classes count as wrong.

        Args:
            data: As for `learn`, but of several splits the test split is used.
        """
        from hf_nullspace.classifier.task_data import TaskData
        from hf_nullspace.data.reading import Reading

        test = TaskData.read(data, Reading(image_column, label_column, **reading), test=True)
        return tally(self._pairs(test), self.tasks) | {"data": list(test.found)}

    def _pairs(self, test: "TaskData", among: Container[str] | None = None) -> list[tuple[str, str]]:
        """The true and the predicted class of each image, or of those of some classes. A conv net is told the task."""
        names, hidden = test.names_in(self.classes), rank() > 0 or self.settings.get("disable_tqdm")
        truth = {row: names[label] for row, label in enumerate(test.labels.tolist())}
        owners = dict(zip(self.classes, self.manifest.class_tasks, strict=True))
        groups: dict[int | None, list[int]] = defaultdict(list)
        for row, name in truth.items():
            if among is None or name in among:
                groups[owners.get(name, max(owners.values(), default=0)) if self.state.is_conv else None].append(row)
        pairs: list[tuple[str, str]] = []
        for task, rows in groups.items():
            shown = tqdm(rows, "Evaluating", unit="image", leave=False, delay=1, disable=bool(hidden))
            best = self.predict((test.images[row] for row in shown), top_k=1, task=task)
            pairs += [(truth[row], answer[0]["label"]) for row, answer in zip(rows, best, strict=True)]
        return pairs

    def _candidates(self, task: int | None) -> int:
        """The number of classes among which a prediction for this task chooses."""
        sizes = self.manifest.task_sizes
        if not self.state.is_conv:
            require(task is None, "task is for task-incremental models. This one predicts among all its classes.")
            return len(self.classes)
        require(
            (task is None and len(sizes) == 1) or task in range(len(sizes)),
            f"This model has one head per task. Set task to the images' task, from 0 to {len(sizes) - 1}; "
            "`info` lists their classes.",
        )
        require(sizes[task or 0], f"Task {task} has no class left.")
        return sizes[task or 0]

    def _set(self, state: ModelState) -> None:
        self.encoder.load_weights(state.weights)
        self.state = state

    def _change(self, state: ModelState) -> None:
        self._previous = self.state
        self._set(state)


def _encoder(
    base: Checkpoint, model: Any, config: NullSpaceAdapterConfig | ConvNetConfig, hardware: Hardware, seed: int
) -> Encoder | ConvEncoder:
    with short_of_memory("The model does not fit on the device. Free it, choose a smaller model, or set use_cpu."):
        if isinstance(config, ConvNetConfig):
            return ConvEncoder(config, hardware.device, hardware.dtype, seed)
        return Encoder(base, model, config, hardware.device, hardware.dtype, seed)
