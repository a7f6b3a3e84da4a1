"""One call of `ContinualClassifier.learn`. It is apart so that predicting imports neither `Trainer` nor `datasets`."""

from collections.abc import Sequence
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import TrainerCallback

from hf_nullspace.catalog import method_info
from hf_nullspace.classifier.adapter_lesson import AdapterLesson
from hf_nullspace.classifier.conv_lesson import ConvLesson
from hf_nullspace.classifier.feature_lesson import FeatureLesson
from hf_nullspace.classifier.lesson import ImageLesson
from hf_nullspace.classifier.report import MIN_TRIAL_IMAGES, TaskReport, tally
from hf_nullspace.classifier.scoring import Scorer
from hf_nullspace.classifier.settings import require_fitting_base
from hf_nullspace.classifier.state import ModelState
from hf_nullspace.classifier.task_data import TaskData
from hf_nullspace.data.names import require_few_enough
from hf_nullspace.errors import require
from hf_nullspace.methods.lesson import Outcome, Trial
from hf_nullspace.models.conv_net import task_columns
from hf_nullspace.models.weights import not_finite
from hf_nullspace.runtime.memory import short_of_memory

_REPORT_SAMPLE = 200
_SMALLER_BATCH = (
    "Lower per_device_train_batch_size. Raising gradient_accumulation_steps by the same factor keeps the global batch."
)


def learn_task(
    scorer: Scorer,
    task: TaskData,
    settings: dict[str, Any],
    callbacks: Sequence[TrainerCallback],
    assess: bool,
    heads: Sequence[int] | None,
) -> tuple[ModelState, TaskReport]:
    """Train the scorer's encoder, and return the new state without putting it in place."""
    state, old = scorer.state, scorer.state.manifest
    require(
        not old.withheld_images,
        f"{old.method} learns from stored images, and this model was uploaded without its {old.withheld_images}. "
        "Go on from the original, or push that with include_images.",
    )
    require_fitting_base(old.method, old.base_model, settings)
    names, known = task.names_in(old.classes), set(old.classes)
    added = [name for name in names if name not in known]
    frozen = method_info(old.method).on_features
    require(
        added == names or not (state.is_conv or frozen),
        f"The model has the classes {sorted(known & set(names))} already, and "
        f"{'a conv net' if state.is_conv else old.method} cannot add images to a class.",
    )
    require_few_enough(len(old.classes) + len(added))
    classes, prompts = old.classes + added, scorer.prompts_with(added)
    tasks = old.tasks + _tasks(state, names, heads)
    manifest = replace(old, classes=classes, prompts=prompts, tasks=tasks, results=[], last_command="")
    ids = {name: class_id for class_id, name in enumerate(classes)}
    labels = torch.tensor([ids[name] for name in names])[task.labels]

    state, method = replace(state, manifest=manifest), state.method()
    tasks_before = method.num_tasks
    with TemporaryDirectory() as scratch, short_of_memory(_SMALLER_BATCH):
        settings = {"output_dir": scratch, **settings}
        kind = ConvLesson if state.is_conv else FeatureLesson if frozen else AdapterLesson
        lesson = kind(replace(scorer, state=state), method, len(old.tasks), task.images, labels, settings, callbacks)
        outcome = method.learn(lesson)
    learned = replace(
        state, weights=scorer.encoder.weights(), head=outcome.head._asdict(), shared=outcome.shared
    ).with_method(method)
    faulty = not_finite(learned.weights | learned.head | learned.shared | learned.memory())
    require(not faulty, f"The task left NaN or infinity in {', '.join(faulty[:3])}. Lower the learning rate.")
    estimate = outcome.old_accuracy
    report = TaskReport(
        images_per_class=dict(zip(names, task.labels.bincount().tolist(), strict=True)),
        added=added,
        num_old_classes=len(old.classes),
        **lesson.training,
        accuracy=_accuracy(lesson, outcome, replace(scorer, state=learned), assess),
        old_classes={"before": estimate[0], "after": estimate[1], "measured": False} if estimate else None,
        seconds=dict(lesson.stopwatch.seconds),
        method=method.summary() if method.num_tasks > tasks_before else {},
    )
    return learned, report


def _tasks(state: ModelState, names: list[str], heads: Sequence[int] | None) -> list[list[str]]:
    if heads is None:
        return [names]
    joint = state.is_conv and method_info(state.manifest.method).joint
    require(joint, "Only multitask on a conv net learns several heads at once.")
    require(sum(heads) == len(names), f"The heads have {sum(heads)} classes in all, and the data has {len(names)}.")
    return [names[columns] for columns in task_columns(list(heads))]


def _accuracy(lesson: ImageLesson, outcome: Outcome, scorer: Scorer, assess: bool) -> dict[str, Any] | None:
    """On the method's held-out images or, for a method that holds none out, on a sample of the task's."""
    trial, state, manifest = outcome.held_out, scorer.state, scorer.state.manifest
    if trial is None and assess:
        rows = torch.randperm(len(lesson.labels), generator=lesson.generator())[:_REPORT_SAMPLE]
        labels = lesson.labels[rows]
        tasks = torch.tensor(manifest.class_tasks)[labels] if state.is_conv else None
        trial = Trial(labels, lesson.logits(scorer, rows, tasks).argmax(1))
    if trial is None or len(trial.labels) < MIN_TRIAL_IMAGES or len(manifest.classes) < 2:
        return None
    pairs = sorted(zip(trial.labels.tolist(), trial.predictions.tolist(), strict=True))
    result = tally(((manifest.classes[a], manifest.classes[b]) for a, b in pairs), manifest.tasks)
    return result | {"held_out": outcome.held_out is not None or not lesson.training["steps"]}
