"""One progress bar for a whole run, whose time estimate allows for the test set growing task by task."""

import logging
from contextlib import ExitStack
from typing import Any

from tqdm.auto import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm
from transformers import TrainerCallback, TrainerState

from hf_nullspace.catalog import method_info
from hf_nullspace.experiment.plan import Plan
from hf_nullspace.runtime.distributed import world_size

# Training on an image costs about two passes over it, since the frozen weights need no gradient.
_TRAINING_COST = 2


class RunProgress(TrainerCallback, ExitStack):
    """Counts work in passes over an image."""

    def __init__(self, plan: Plan, lessons: list[range], resumed: bool, show: bool) -> None:
        ExitStack.__init__(self)
        self.plan = plan
        work = sum(self._training(lesson) + self._evaluation(lesson.stop + 1) for lesson in lessons)
        work += 0 if resumed else self._evaluation(len(plan.benchmark.tasks))
        layout = "Run {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} left"
        show = show and method_info(plan.run.method).trains
        self.bar = self.enter_context(tqdm(total=work, bar_format=layout, smoothing=0, leave=False, disable=not show))
        if logging.getLogger("hf_nullspace").handlers:
            self.enter_context(logging_redirect_tqdm([logging.getLogger("hf_nullspace")]))

    def for_lesson(self, lesson: range) -> TrainerCallback:
        self.lesson_work = self._training(lesson)
        return self

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.bar.update(self.lesson_work // state.max_steps)

    def evaluated(self, num_tasks: int) -> None:
        self.bar.update(self._evaluation(num_tasks))

    def _training(self, lesson: range) -> int:
        settings = self.plan.training
        if settings["max_steps"] > 0:
            batch = settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"] * world_size()
            return _TRAINING_COST * settings["max_steps"] * batch
        images = sum(len(self.plan.benchmark.tasks[task]["train"]) for task in lesson)
        return int(_TRAINING_COST * settings["num_train_epochs"] * images)

    def _evaluation(self, num_tasks: int) -> int:
        return sum(self.plan.benchmark.test_sizes[:num_tasks])
