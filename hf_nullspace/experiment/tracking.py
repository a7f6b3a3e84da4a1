"""A run in Weights & Biases and in `Trainer`'s other `report_to` targets: one run, on one axis of steps.

`Trainer` would start each task's steps at 0. Here they go on, and a task's evaluation counts as one more, so that a
task with no training has a place of its own.
"""

import io
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from PIL import Image
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks

from hf_nullspace.config import decides
from hf_nullspace.errors import UsageError, first_line
from hf_nullspace.reporting.plots import Plot
from hf_nullspace.reporting.runs import SEEDS, digest


class Tracking(TrainerCallback, AbstractContextManager["Tracking"]):
    """
    Args:
        targets: Empty on all processes but the first.
        run_id: The same again when the run resumes.
        history: The records of the tasks that are done.
    """

    def __init__(
        self, targets: list[str], args: TrainingArguments, config: dict[str, Any], run_id: str, history: Sequence[Any]
    ) -> None:
        self._args, self._state = args, TrainerState(global_step=sum(record["steps"] + 1 for record in history))
        self._offset = self._state.global_step
        self._wandb = _start_wandb(config, run_id, args.run_name) if "wandb" in targets else None
        others = [target for target in targets if target != "wandb"]
        self._others = [kind() for kind in get_reporting_integration_callbacks(others)]
        self._tell("on_train_begin")

    def __exit__(self, kind: type[BaseException] | None, *error: Any) -> None:
        self._tell("on_train_end")
        if self._wandb:
            self._wandb.finish(exit_code=int(kind is not None))

    def on_log(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._log(self._offset + state.global_step, "train", kwargs["logs"])

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._offset += state.global_step

    def task_ended(self, results: Mapping[str, Any]) -> None:
        record, matrix = results["history"][-1], results["accuracy_matrix"]
        scalars = {
            "tasks": len(results["tasks"] if results["metrics"]["avg"] is None else matrix),
            **results["metrics"],
            "first_task": matrix[-1][0],
            **{f"subspace/{name}": size for name, size in record["method"].get("protected_directions", {}).items()},
            **{f"residual/{name}": size for name, size in (record["residuals"] or {}).items()},
        }
        self._offset += 1
        self._log(self._offset, "eval", scalars)

    def run_ended(self, results: Mapping[str, Any], plots: Sequence[Plot]) -> None:
        if self._wandb:
            import wandb

            columns: list[Any] = [f"task {task}" for task in range(len(results["tasks"]))]
            images = {f"plots/{plot.name}": wandb.Image(Image.open(io.BytesIO(plot.files["png"]))) for plot in plots}
            table = wandb.Table(columns, results["accuracy_matrix"])
            self._wandb.log({"step": self._offset, "accuracy_matrix": table, **images})

    def _log(self, step: int, kind: str, values: Mapping[str, Any]) -> None:
        scalars = {key: value for key, value in values.items() if isinstance(value, int | float)}
        if self._wandb:  # not through `step=`, which would drop the points that a resumed run repeats
            self._wandb.log({"step": step, **{f"{kind}/{key}": value for key, value in scalars.items()}})
        self._state.global_step = step
        self._tell("on_log", logs={f"eval_{key}" if kind == "eval" else key: value for key, value in scalars.items()})

    def _tell(self, event: str, **details: Any) -> None:
        for callback in self._others:
            getattr(callback, event)(self._args, self._state, TrainerControl(), model=None, **details)


def _start_wandb(config: dict[str, Any], run_id: str, name: str | None) -> Any:
    """The environment's choices, such as those of a W&B sweep's agent, come first."""
    import wandb

    shared = {key: value for key, value in config.items() if key not in SEEDS and decides(key)}
    group = f"{config['method']}-{digest(shared)}"
    ours = {"project": "hf-nullspace", "id": run_id, "group": group, "name": f"{group}-seed-{config['seed']}"}
    variables = {"project": "WANDB_PROJECT", "id": "WANDB_RUN_ID", "group": "WANDB_RUN_GROUP", "name": "WANDB_NAME"}
    options: dict[str, Any] = {key: value for key, value in ours.items() if variables[key] not in os.environ}
    options |= {"name": name} if name else {}
    try:
        run = wandb.init(**options, config=config, resume="allow", allow_val_change=True)
    except wandb.Error as error:
        raise UsageError(
            f"Cannot start W&B: {first_line(error)}\nRun `wandb login`, or set WANDB_MODE=offline."
        ) from error
    run.define_metric("step")
    run.define_metric("*", step_metric="step")
    return run
