"""The one task loop. It calls a backbone, a head and a rule, and none of them calls it.

It is apart so that predicting imports neither `Trainer` nor `datasets`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from hf_nullspace.backbones.base import Backbone, Tensors
from hf_nullspace.backbones.conv.net import task_columns
from hf_nullspace.backbones.task import Task
from hf_nullspace.backbones.weights import not_finite
from hf_nullspace.classifier.learned_images import LearnedImages
from hf_nullspace.classifier.repeats import new_images
from hf_nullspace.classifier.report import MIN_TRIAL_IMAGES, TaskReport, tally
from hf_nullspace.classifier.state import Manifest, ModelState
from hf_nullspace.classifier.task_data import TaskData
from hf_nullspace.data.images import describe
from hf_nullspace.data.names import require_few_enough
from hf_nullspace.errors import require
from hf_nullspace.heads.base import Head, Outcome, Trial
from hf_nullspace.heads.zero_shot_check import require_no_collapse
from hf_nullspace.registry import method_info
from hf_nullspace.reporting.summaries import MIN_FOR_SHARE
from hf_nullspace.rules.base import Place, Rule
from hf_nullspace.rules.probe import Probe
from hf_nullspace.runtime.distributed import own_share, rank
from hf_nullspace.runtime.memory import short_of_memory
from hf_nullspace.runtime.stopwatch import Stopwatch
from hf_nullspace.training.arguments import training_arguments
from hf_nullspace.training.stages import train_stage

_REPORT_SAMPLE, _PROBE_BATCH = 200, 32
# Where most images are near-copies and a class has only a few bursts, those are often all of one scene. Held-out
# frames of road signs then scored 40 points above other signs.
_BURSTY, _FEW_BURSTS = 0.6, 10
_SMALLER_BATCH = (
    "Lower per_device_train_batch_size. Raising gradient_accumulation_steps by the same factor keeps the global batch."
)


@dataclass(frozen=True)
class Learned:
    outcome: Outcome
    backbone_memory: Tensors
    training: dict[str, Any]
    seconds: dict[str, float]
    summary: dict[str, Any]


def learn(head: Head, rule: Rule, task: Task, memory: Tensors, callbacks: Sequence[TrainerCallback]) -> Learned:
    """Change the task's backbone, whose memory this is, and the rule's memory."""
    backbone, whole, steps = task.backbone, Stopwatch(), Stopwatch()
    rule.given_place = Place(task.index, len(task.labels.unique()), task.num_old)
    probe, records = None, []
    with whole.measure("memory"):
        update = backbone.adapting(task, memory)
        for number, stage in enumerate(head.stages(task)):
            if task.can_train:
                with update.training(), steps.measure("train"):
                    probe, record = train_stage(stage, number, rule, task, callbacks)
                records.append(record)
        outcome = head.fitted(task, update)
        if not rule.needs_labels:
            rule.before_task(backbone)
            probe = _embedding_probe(task)
        if probe:
            rule.end_task(probe)
        update.finish()
    training = (records or [{"batch_size": None, "loss": None}])[0] | {"steps": sum(r["steps"] for r in records)}
    seconds = dict(whole.seconds) | {
        "train": steps.seconds["train"],
        "memory": whole.seconds["memory"] - steps.seconds["train"],
    }
    return Learned(outcome, update.memory, training, seconds, (rule.summary() if probe else {}) | outcome.summary)


def learn_task(
    backbone: Backbone,
    state: ModelState,
    data: TaskData,
    settings: dict[str, Any],
    callbacks: Sequence[TrainerCallback],
    assess: bool,
    heads: Sequence[int] | None,
    skip_learned: bool,
) -> tuple[ModelState, TaskReport]:
    """Train the backbone, and return the new state without putting it in place. With no new image, it is `state`."""
    old, progress = state.manifest, rank() == 0 and not settings.get("disable_tqdm")
    backbone.require_fitting(old.base_model, settings)
    with TemporaryDirectory() as scratch, short_of_memory(_SMALLER_BATCH):
        settings = {"output_dir": scratch, **settings}  # `Trainer` wants one, though it saves nothing
        training_arguments(settings, backbone.hardware)  # a mistake shows before the images are read
        cached = settings.get("feature_cache", False)
        new = new_images(data, state, lambda data: backbone.read(data.images, progress, cached), skip_learned)
        report = TaskReport(num_old_classes=len(old.classes), repeats=asdict(new.repeats))
        if not len(new.rows):
            return state, report

        names = new.data.names_in(old.classes)
        manifest = _with_task(backbone, old, names, heads)
        ids = {name: class_id for class_id, name in enumerate(manifest.classes)}
        labels, rule = torch.tensor([ids[name] for name in names])[new.data.labels], state.rule()
        lists = (manifest.classes, manifest.prompts, len(old.classes), manifest.task_sizes)
        task = Task(len(old.tasks), new.images, labels, *lists, settings, method_info(old.method).stores_images)
        learned = learn(state.open_head(), rule, task, state.backbone_memory(), callbacks)
    if not learned.training["steps"] or learned.summary.get("update_kept") == 0:
        manifest = replace(manifest, head_only_tasks=[*old.head_only_tasks, task.index])
    files_N, tasks_N = torch.from_numpy(data.digests)[new.rows], torch.tensor(manifest.class_tasks)[labels]
    images = state.learned_images().add(LearnedImages(files_N, new.pixels_N, labels, tasks_N))
    state = replace(state, learned_images=lambda: images)
    outcome = learned.outcome
    state = replace(
        state, manifest=manifest, weights=backbone.weights(), head=outcome.linear._asdict(), shared=outcome.shared
    )
    state = state.with_memory(rule, outcome.memory, learned.backbone_memory)
    faulty = not_finite(state.weights | state.head | state.shared | state.memory())
    require(not faulty, f"The task left NaN or infinity in {', '.join(faulty[:3])}. Lower the learning rate.")
    if assess and learned.training["steps"] and manifest.head.needs_text and not backbone.adapts:
        require_no_collapse(task, state.logits(task.images))

    trial = outcome.held_out or (_sample_trial(task, state) if assess else None)
    suspects = [
        {
            "image": describe(new.data.images[row], int(new.rows[row])),
            "label": manifest.classes[labels[row]],
            "looks_like": manifest.classes[other],
            "score": score,
        }
        for row, other, score in outcome.suspects
    ]
    report = replace(
        report,
        task=task.index,
        images_per_class=dict(zip(names, new.data.labels.bincount().tolist(), strict=True)),
        added=manifest.classes[len(old.classes) :],
        **learned.training,
        accuracy=_accuracy(trial, manifest, held_out=outcome.held_out is not None or not learned.training["steps"]),
        suspects=suspects,
        seconds=learned.seconds,
        method=learned.summary,
    )
    return state, report


def _with_task(backbone: Backbone, old: Manifest, names: list[str], heads: Sequence[int] | None) -> Manifest:
    require(
        not old.withheld_images,
        f"{old.method} learns from stored images, and this model was uploaded without its {old.withheld_images}. "
        "Go on from the original, or push that with include_images.",
    )
    known = set(old.classes)
    added = [name for name in names if name not in known]
    require(
        added == names or old.head.extends_classes,
        f"The model has the classes {sorted(known & set(names))} already, and "
        f"{'a conv net' if old.head.needs_task else old.method} cannot add images to a class.",
    )
    require_few_enough(len(old.classes) + len(added))
    tasks = [names]
    if heads is not None:
        joint = old.head.needs_task and method_info(old.method).joint
        require(joint, "Only multitask on a conv net learns several heads at once.")
        require(sum(heads) == len(names), f"The heads have {sum(heads)} classes in all, and the data has {len(names)}.")
        tasks = [names[columns] for columns in task_columns(list(heads))]
    classes, prompts = old.classes + added, backbone.prompts_with(old.prompts, added)
    return replace(old, classes=classes, prompts=prompts, tasks=old.tasks + tasks, results=[], last_command="")


def _embedding_probe(task: Task) -> Probe:
    """All the task's images, uncropped. The loss is each unit embedding's part along a random direction."""
    backbone, generator = task.backbone, task.generator()
    order = torch.randperm(len(task.labels), generator=generator)

    def batches(samples: int | None) -> Iterator[dict[str, Tensor]]:
        rows = torch.tensor(own_share(order[:samples].tolist()), dtype=torch.long)
        return (task.images.batch(part) for part in rows.split(min(backbone.eval_batch, _PROBE_BATCH)) if len(part))

    def loss(batch: dict[str, Tensor]) -> Tensor:
        z_BD = torch.nn.functional.normalize(backbone(**batch), dim=1)
        return (z_BD * torch.randn(z_BD.shape, generator=generator).to(z_BD)).sum()

    return Probe(backbone, batches, loss)


def _sample_trial(task: Task, state: ModelState) -> Trial:
    """For a head that holds no images out."""
    rows = torch.randperm(len(task.labels), generator=task.generator())[:_REPORT_SAMPLE]
    labels = task.labels[rows]
    return Trial(labels, state.logits(task.images, rows, torch.tensor(state.manifest.class_tasks)[labels]).argmax(1))


def _accuracy(trial: Trial | None, manifest: Manifest, held_out: bool) -> dict[str, Any] | None:
    if trial is None or len(trial.labels) < MIN_TRIAL_IMAGES or len(manifest.classes) < 2:
        return None
    count = len(trial.labels)
    bursts = trial.bursts or count
    if count >= MIN_FOR_SHARE and bursts < _BURSTY * count and bursts < _FEW_BURSTS * len(trial.labels.unique()):
        return None
    pairs = sorted(zip(trial.labels.tolist(), trial.predictions.tolist(), strict=True))
    result = tally(((manifest.classes[a], manifest.classes[b]) for a, b in pairs), manifest.tasks)
    return result | {"held_out": held_out, "independent_images": bursts}
