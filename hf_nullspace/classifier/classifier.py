"""A classifier that learns new classes task by task."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from hf_nullspace.backbones import backbone_class
from hf_nullspace.backbones.adapters import settings_of
from hf_nullspace.backbones.base import Backbone, Blueprint
from hf_nullspace.backbones.checkpoint import Checkpoint
from hf_nullspace.backbones.head_scores import UNKNOWN_BELOW
from hf_nullspace.backbones.images import Images
from hf_nullspace.classifier import corrections
from hf_nullspace.classifier.hub import push_model
from hf_nullspace.classifier.parts import all_method_args, create_parts, name_of, require_fitting_base
from hf_nullspace.classifier.predictor import Predictor, Scored, Testing
from hf_nullspace.classifier.report import TaskReport
from hf_nullspace.classifier.state import Manifest, ModelState, Result
from hf_nullspace.classifier.storage import open_model, write_model
from hf_nullspace.config import LEARNING_DEFAULTS, ModelSettings
from hf_nullspace.data.cache import decode_fitted
from hf_nullspace.data.fitting import chunks, unreadable_message
from hf_nullspace.data.images import ImageSource, describe, each_image
from hf_nullspace.data.preprocessing import Preprocessing
from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.registry import DEFAULT_CHECKPOINT, DEFAULT_METHOD, HEADS, with_defaults
from hf_nullspace.rules.base import Rule
from hf_nullspace.runtime.distributed import barrier, rank
from hf_nullspace.runtime.hardware import Hardware
from hf_nullspace.runtime.memory import short_of_memory
from hf_nullspace.settings import coerce, field_types, take
from hf_nullspace.training.arguments import check_training, training_types

if TYPE_CHECKING:
    from transformers import TrainerCallback

    from hf_nullspace.classifier.onnx.export import ExportCheck
    from hf_nullspace.classifier.task_data import TaskData
    from hf_nullspace.data.sources import Data

_TOO_LARGE = "The model does not fit on the device. Free it, choose a smaller model, or set use_cpu."


class ContinualClassifier(Predictor):
    """A backbone, a head, and a rule's memory of earlier tasks.

    Start one with `from_base` or `from_pretrained`.
    """

    state: ModelState

    def __init__(self, backbone: Backbone, state: ModelState, settings: dict[str, Any]) -> None:
        self.backbone, self.settings = backbone, settings
        self._previous: ModelState | None = None
        self._set(state)

    @classmethod
    def from_base(
        cls,
        model_name_or_path: str | os.PathLike[str] = DEFAULT_CHECKPOINT,
        method: str | Rule = DEFAULT_METHOD,
        method_args: Mapping[str, Any] | None = None,
        model_revision: str | None = None,
        peft_config: Any = None,
        **settings: Any,
    ) -> ContinualClassifier:
        """Start a classifier with no classes.

        Args:
            method: A name, or a rule object, whose settings are taken over.
            peft_config: Any PEFT config, in place of the method's own adapter.
            settings: `adapter`, `head`, `prompt`, `image_size`, `adapter_*` and the training keys of docs/settings.md.
        """
        if isinstance(method, Rule):
            require(not method.num_tasks, "This method object remembers another model's tasks. Pass a new one.")
            method_args = asdict(method.config) | dict(method_args or {})
            method = name_of(method)
        settings |= settings_of(peft_config) if peft_config is not None else {}
        given = with_defaults(method, model_name_or_path, settings | {"method_args": method_args})
        method_args = all_method_args(method, given["head"], given.pop("method_args"))
        settings = coerce(given, field_types(ModelSettings) | training_types())
        model = take(ModelSettings, settings)
        settings = LEARNING_DEFAULTS | check_training(settings)
        hardware = Hardware.choose(settings)

        checkpoint = Checkpoint.find(model_name_or_path, model_revision)
        require_fitting_base(method, checkpoint, model, method_args | settings)
        preprocessing = Preprocessing.from_processor(checkpoint.load_image_processor())
        preprocessing = preprocessing.at_size(model.image_size) if model.image_size else preprocessing
        if HEADS[model.head].squashes_images:
            preprocessing = replace(preprocessing, resize=preprocessing.size)
        with short_of_memory(_TOO_LARGE):
            blueprint = Blueprint(checkpoint, "", preprocessing, model)
            backbone = backbone_class(checkpoint).start(blueprint, peft_config, hardware, settings)
        rule = create_parts(method, model.head, method_args)[0]
        rule.before_task(backbone)  # a rule that does not fit this adapter says so now
        rule.release()
        # The number format is the machine's choice, except that a model asked to run in float32 stays so.
        kept = {
            key: settings[key] for key in [*LEARNING_DEFAULTS, *(["bf16"] if settings.get("bf16") is False else [])]
        }
        manifest = Manifest(**vars(backbone.blueprint), method=method, method_args=method_args, settings=kept)
        return cls(backbone, ModelState(manifest, backbone.config, backbone.weights(), {}, rule.state_dict), settings)

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        revision: str | None = None,
        base_model: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> ContinualClassifier:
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
        with short_of_memory(_TOO_LARGE):
            backbone = backbone_class(manifest.base_model).load(state.manifest, state.config, hardware, settings)
        classifier = cls(backbone, state, settings)
        if state.head:  # a head may score its own way, so it is tried
            try:
                head, z_1D = state.open_head(), torch.ones(1, backbone.feature_size)
                shape = head.scores(z_1D).shape
                head.familiarity(z_1D)
            except (RuntimeError, LookupError, ValueError) as error:
                raise UsageError(f"The model's head does not fit its network: {first_line(error)}") from error
            require(shape == (1, len(manifest.classes)), "The model's head does not fit its classes.")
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

    def export(
        self,
        folder: str | os.PathLike[str],
        format: str = "transformers",
        int8: bool = False,
        check_images: Iterable[ImageSource] | ImageSource | None = None,
    ) -> ExportCheck | None:
        """Write a folder that runs without this package. For ONNX, return how it compares with the float32 model.

        Args:
            format: `transformers`, for `pipeline("image-classification")`, or `onnx`, for ONNX Runtime.
            int8: For ONNX, compute the tower's linear layers in 8 bits.
            check_images: For ONNX, images or folders of them, on which the export must answer as the model does.
        """
        from hf_nullspace.classifier.export import export

        return export(self.state, folder, format, int8, check_images)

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

    def merge_classes(self, source: str, into: str) -> None:
        """Make the images of `source` count as `into`, which keeps its name."""
        self._change(corrections.merged(self.state, self.backbone, source, into))

    def add_class(self, name: str) -> None:
        """Add a class by its name alone, as a task with no images. It takes a text tower."""
        self._change(corrections.with_class(self.state, self.backbone, name))

    def forget(self, task: int, label: str | None = None, relabel: str | None = None) -> None:
        """Take back what a task taught the head. What the adapters learned from it stays.

        Args:
            task: An index into `tasks`, which keeps an empty entry for a task that is forgotten.
            label: Only the task's images with this label.
            relabel: Give the images this label instead, which may be a new class.
        """
        self._change(corrections.forgotten(self.state, self.backbone, task, label, relabel))

    def undo(self) -> None:
        """Go back to the state before this object's last `learn`, `forget` or change of its classes."""
        if self._previous is None:
            raise UsageError("This classifier has no change to undo. For a saved one, use undo_last_change(folder).")
        self._set(self._previous)
        self._previous = None

    def learn(
        self,
        data: Data | TaskData,
        *,
        eval_data: Data | None = None,
        callbacks: Sequence[TrainerCallback] = (),
        assess: bool = True,
        heads: Sequence[int] | None = None,
        skip_learned: bool = True,
        **settings: Any,
    ) -> TaskReport:
        """Learn one task. If it fails or is interrupted, the classifier stays as it was.

        Args:
            data: A folder of class folders, a dataset id, a `Dataset`, or a `DatasetDict` whose `train` split is
                used. A class that the model has already gains the images.
            eval_data: Other labelled images, on which the effect on old classes is measured.
            assess: False spares a method that holds no images out one more pass for the report's accuracy.
            heads: For `multitask` on a conv net, the numbers of classes of several tasks that the data holds in order.
            skip_learned: False learns an image even if the model has learned it, or the data has it twice.
            settings: Training settings for this task only, and how to read the data, such as `label_column`.
        """
        from hf_nullspace.classifier.evaluation import answers, tested
        from hf_nullspace.classifier.learn import learn_task
        from hf_nullspace.classifier.task_data import TaskData
        from hf_nullspace.data.reading import Reading

        reading = take(Reading, settings)
        fixed = [key for key in settings if key in (*Hardware.KEYS, *field_types(ModelSettings))]
        require(not fixed, f"{', '.join(fixed)} cannot change between tasks. Pass it when you load the classifier.")
        settings = self.settings | check_training(settings)
        task = TaskData.read(data, reading)
        start, old = self.state, set(self.classes)
        testing = self._testing()
        test = None if eval_data is None else task.read_evaluation_data(eval_data, reading, testing.learned)
        before = answers(self, test, testing, old) if test else []
        try:
            state, report = learn_task(self.backbone, start, task, settings, callbacks, assess, heads, skip_learned)
            self._set(state)
            report = replace(report, data=[*task.found, *(test.found if test else ())])
            if test:
                after = answers(self, test, self._testing())
                result = tested(after, self.tasks)
                if test.held_out and state is not start:
                    self.state = state.with_result(Result(test.name, result["accuracy"], len(after)))
                if before:
                    old_ones = {"before": before, "after": [answer for answer in after if answer.truth in old]}
                    measured = {when: tested(found, [])["accuracy"] for when, found in old_ones.items()}
                    report = replace(report, old_classes=measured | {"measured": True})
                report = replace(report, evaluation=result)
        except BaseException:
            self._set(start)
            raise
        self._previous = self._previous if state is start else start
        return report

    @torch.no_grad()
    def embed(self, images: Iterable[ImageSource] | ImageSource) -> torch.Tensor:
        """The unit embedding of each image under the present weights, as a row of a float32 tensor on the CPU."""
        require(not self.state.differs_by_task, "This model's network differs by task, so it has no one embedding.")
        parts, faults = [torch.zeros(0, self.backbone.size)], []
        for chunk in chunks(enumerate(each_image(images))):
            sources = [source for _, source in chunk]
            pixels, bad = decode_fitted(sources, self.manifest.preprocessing)
            faults += [f"{describe(sources[index], chunk[index][0])}: {why}" for index, why in bad.items()]
            z_BD = Images(self.backbone, sources, pixels=pixels).features()[:, : self.backbone.size]
            parts.append(torch.nn.functional.normalize(z_BD, dim=1).cpu())
        require(not faults, unreadable_message(faults))
        return torch.cat(parts)

    def _score(self, sources: list[ImageSource], task: int | None) -> Iterator[Scored | str]:
        pixels, faults = decode_fitted(sources, self.manifest.preprocessing)
        tasks = None if task is None else torch.full((len(sources),), task)
        logits_BC, familiarity_B = self.state.answers(Images(self.backbone, sources, pixels=pixels), tasks)
        for index, logits_C in enumerate(logits_BC.double().numpy(force=True)):
            familiar = None if familiarity_B is None else float(familiarity_B[index])
            unknown = None if familiar is None else familiar < UNKNOWN_BELOW
            yield faults.get(index) or Scored(logits_C, familiar, unknown)

    def _testing(self) -> Testing:
        manifest, is_main = self.manifest, rank() == 0
        owners = dict(zip(manifest.classes, manifest.class_tasks, strict=True)) if manifest.head.needs_task else {}
        learned = self.state.learned_images().files_N.numpy()
        return Testing(owners, learned, is_main, is_main and not self.settings.get("disable_tqdm"))

    def _candidates(self, task: int | None) -> int:
        sizes = self.manifest.task_sizes
        if not self.manifest.head.needs_task:
            return super()._candidates(task)
        require(
            (task is None and len(sizes) == 1) or task in range(len(sizes)),
            f"This model has one head per task. Set task to the images' task, from 0 to {len(sizes) - 1}; "
            "`info` lists their classes.",
        )
        require(sizes[task or 0], f"Task {task} has no class left.")
        return sizes[task or 0]

    def _set(self, state: ModelState) -> None:
        self.backbone.load_weights(state.weights)
        self.state = state

    def _change(self, state: ModelState) -> None:
        self._previous = self.state
        self._set(state)
