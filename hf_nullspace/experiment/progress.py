"""One progress bar for a whole run, whose time estimate allows for the test set growing task by task."""

import logging
from contextlib import ExitStack
from typing import Any

from tqdm.contrib.logging import logging_redirect_tqdm
from transformers import TrainerCallback, TrainerState

from hf_nullspace.experiment.plan import Plan
from hf_nullspace.runtime.progress import progress_bar

# Training on an image costs about two passes over it, since the frozen weights need no gradient.
_TRAINING_COST = 2


class RunProgress(TrainerCallback, ExitStack):
    """Counts work in passes over an image. A stage is the first evaluation, or a task with its evaluation."""

    def __init__(self, plan: Plan, groups: list[range], resumed: bool, show: bool) -> None:
        ExitStack.__init__(self)
        tasks, sizes = plan.benchmark.tasks, plan.benchmark.test_sizes
        passes = _TRAINING_COST * plan.training["num_train_epochs"]
        # Each stage's training and evaluation.
        self.stages = [] if resumed else [(0, sum(sizes))]
        for group in groups:
            self.stages.append((int(passes * sum(len(tasks[t]["train"]) for t in group)), sum(sizes[: group.stop])))
        self.finished = 0
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} left"
        work = sum(map(sum, self.stages))
        self.bar = self.enter_context(progress_bar(None, "Run", show, total=work, bar_format=layout, smoothing=0))
        if logging.getLogger("hf_nullspace").handlers:
            self.enter_context(logging_redirect_tqdm([logging.getLogger("hf_nullspace")]))

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.bar.update(self.finished + self.stages[0][0] * state.global_step // state.max_steps - self.bar.n)

    def finish_stage(self) -> None:
        self.finished += sum(self.stages.pop(0))
        self.bar.update(self.finished - self.bar.n)
