"""Every method's step beside `finetune`'s on the same model, and the work between tasks beside a task's training."""

from argparse import Namespace
from collections.abc import Iterator
from tempfile import TemporaryDirectory
from typing import Any

from datasets import Dataset

from benchmarks.common import TIMED, Row, StepClock, load_tasks, now
from hf_nullspace import ContinualClassifier
from hf_nullspace.classifier.parts import all_method_args
from hf_nullspace.registry import CONV, METHODS, PRETRAINED

# CIFAR-100 in 10 tasks, for 4 epochs.
_PAPER_IMAGES = 4 * 5000


def step_seconds(classifier: ContinualClassifier, tasks: list[Dataset], warm_up: int, steps: int) -> float:
    """In the last task."""
    for task in tasks[:-1]:
        classifier.learn(task, max_steps=warm_up, **TIMED)
    clock = StepClock(warm_up)
    classifier.learn(tasks[-1], max_steps=warm_up + steps, callbacks=[clock], **TIMED)
    return clock.seconds()


def compared(kind: str, place: str, seconds: Any, names: list[str] | None = None, target: str = "") -> Iterator[Row]:
    # The first two take no step in a second task.
    others = [name for name in METHODS if name not in ("zero_shot", "ranpac", "finetune", "multitask")]
    plain = seconds("finetune")
    for name in names or [name for name in others if kind in METHODS[name].backbones]:
        yield Row(f"A step of `{name}` on {place}", "ms", 1000 * seconds(name), "`finetune`", 1000 * plain, target)


def adapter_methods(options: Namespace) -> Iterator[Row]:
    """Half the usual batch, and adapters in the vision tower only, which makes a projection weigh more."""
    size = max(options.batch_size // 2, 2)
    tasks = load_tasks(options, 2, 2, 2 * size)

    def seconds(method: str) -> float:
        wanted = {"samples": 2, "min_images": 0, "guard": False}
        method_args = {
            key: value for key, value in wanted.items() if key in all_method_args(method, METHODS[method].head, {})
        }
        settings = {"adapter_towers": ["vision"], "per_device_train_batch_size": size, "disable_tqdm": True}
        classifier = ContinualClassifier.from_base(options.model_name_or_path, method, method_args, None, **settings)
        return step_seconds(classifier, tasks, 1, options.steps)

    yield from compared(PRETRAINED, "the backbone", seconds)


def conv_methods(options: Namespace, names: list[str] | None = None, target: str = "") -> Iterator[Row]:
    tasks = load_tasks(options, 2, 5, min(options.task_images, 640))

    def seconds(method: str) -> float:
        classifier = ContinualClassifier.from_base("alexnet", method, validation_share=0, disable_tqdm=True)
        return step_seconds(classifier, tasks, 10, 7 * options.steps)

    yield from compared(CONV, "AlexNet", seconds, names, target)


def adam_nscl_step(options: Namespace) -> Iterator[Row]:
    return conv_methods(options, ["adam_nscl"], "at most 1.25 times")


def between_tasks(options: Namespace) -> Iterator[Row]:
    """The papers' 128 examples are measured. The training of a whole task is worked out from a few steps."""
    (task,) = load_tasks(options, 1, 10, 128)
    for method in ("dmnsp", "gpcns"):
        settings = {"per_device_train_batch_size": options.batch_size, "disable_tqdm": True}
        classifier, clock = (
            ContinualClassifier.from_base(options.model_name_or_path, method, None, None, **settings),
            StepClock(1),
        )
        start = now()
        report = classifier.learn(task, max_steps=1 + options.steps, callbacks=[clock], **TIMED)
        with TemporaryDirectory() as folder:
            classifier.save_pretrained(folder)
        between, training = (
            now() - start - report.seconds["train"],
            clock.seconds() * _PAPER_IMAGES / options.batch_size,
        )
        yield Row(f"Between tasks, `{method}`", "s", between, "a CIFAR-100 task's steps", training)
