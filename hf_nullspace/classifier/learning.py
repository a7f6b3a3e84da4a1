"""One call of `ContinualClassifier.learn`. It is apart so that predicting imports neither `Trainer` nor `datasets`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch
from transformers import TrainerCallback

from hf_nullspace.classifier.lesson import ImageLesson
from hf_nullspace.classifier.report import MIN_TRIAL_IMAGES, TaskReport, tally
from hf_nullspace.classifier.state import Manifest, ModelState
from hf_nullspace.classifier.task_data import TaskData
from hf_nullspace.methods.lesson import Outcome, Trial

if TYPE_CHECKING:
    from hf_nullspace.classifier.classifier import ContinualClassifier

_REPORT_SAMPLE = 200


def learn_task(
    classifier: "ContinualClassifier",
    task: TaskData,
    settings: dict[str, Any],
    callbacks: Sequence[TrainerCallback],
    assess: bool,
) -> tuple[ModelState, TaskReport]:
    """Train the classifier's encoder, and return the new state without putting it in place."""
    state, encoder = classifier.state, classifier.encoder
    old = state.manifest
    names, known = task.names_in(old.classes), set(old.classes)
    added = [name for name in names if name not in known]
    classes, prompts = old.classes + added, classifier.prompts_with(added)
    manifest = replace(old, classes=classes, prompts=prompts, tasks=[*old.tasks, names], results=[])
    ids = {name: class_id for class_id, name in enumerate(classes)}
    labels = torch.tensor([ids[name] for name in names])[task.labels]

    state, method = replace(state, manifest=manifest), state.method()
    tasks_before = method.num_tasks
    with TemporaryDirectory() as scratch:
        lesson = ImageLesson(
            encoder, method, state, task.images, labels, settings, callbacks, classifier.embed, Path(scratch)
        )
        outcome = method.learn(lesson)
    estimate = outcome.old_accuracy
    report = TaskReport(
        images_per_class=dict(zip(names, task.labels.bincount().tolist(), strict=True)),
        added=added,
        num_old_classes=len(old.classes),
        **lesson.training,
        accuracy=_accuracy(lesson, outcome, manifest, assess),
        old_classes={"before": estimate[0], "after": estimate[1], "measured": False} if estimate else None,
        seconds=dict(lesson.stopwatch.seconds),
        method=method.summary() if method.num_tasks > tasks_before else {},
    )
    learned = replace(state, adapter=encoder.adapter_state(), head=outcome.head._asdict())
    return learned.with_method(method), report


def _accuracy(lesson: ImageLesson, outcome: Outcome, manifest: Manifest, assess: bool) -> dict[str, Any] | None:
    """On the method's held-out images or, for a method that holds none out, on a sample of the task's."""
    trial = outcome.held_out
    if trial is None and assess:
        rows = torch.randperm(len(lesson.labels), generator=lesson.generator())[:_REPORT_SAMPLE]
        trial = Trial(lesson.labels[rows], outcome.head(lesson.embed(rows)).argmax(1))
    if trial is None or len(trial.labels) < MIN_TRIAL_IMAGES or len(manifest.classes) < 2:
        return None
    pairs = sorted(zip(trial.labels.tolist(), trial.predictions.tolist(), strict=True))
    result = tally(((manifest.classes[a], manifest.classes[b]) for a, b in pairs), manifest.tasks)
    return result | {"held_out": outcome.held_out is not None or not lesson.training["steps"]}
