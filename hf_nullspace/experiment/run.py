"""A run: for each task, learn, evaluate and save."""

import logging
from contextlib import nullcontext
from dataclasses import asdict
from time import perf_counter
from typing import Any

from datasets import concatenate_datasets

from hf_nullspace.classifier.classifier import ContinualClassifier
from hf_nullspace.classifier.hub import push_model
from hf_nullspace.classifier.state import ModelState, Result
from hf_nullspace.classifier.storage import holds_model, open_model
from hf_nullspace.data.sources import public_name
from hf_nullspace.errors import require
from hf_nullspace.experiment.evaluation import Evaluator
from hf_nullspace.experiment.plan import Plan, make_plan, require_same_run
from hf_nullspace.experiment.progress import RunProgress
from hf_nullspace.experiment.residuals import residuals
from hf_nullspace.experiment.results import Results, peak_memory_bytes, read_results, run_id
from hf_nullspace.experiment.tracking import Tracking
from hf_nullspace.files import locked, write_together
from hf_nullspace.metrics import step_accuracy
from hf_nullspace.recipe_files import Recipe
from hf_nullspace.registry import method_info
from hf_nullspace.reporting.report import PAGE, run_page
from hf_nullspace.runtime.distributed import barrier, gathered, rank, world_size
from hf_nullspace.runtime.hardware import Hardware
from hf_nullspace.runtime.stopwatch import Stopwatch
from hf_nullspace.training.arguments import training_arguments

logger = logging.getLogger(__name__)


def run(recipe: Recipe) -> dict[str, Any]:
    """Run a recipe, or what is left of it, and return the contents of its `results.json`."""
    clock = perf_counter()
    plan = make_plan(recipe)
    with locked(plan.output_dir) if rank() == 0 else nullcontext():
        barrier()
        require_same_run(
            plan.config, plan.defaults, plan.output_dir
        )  # another may have been there, for which this one waited
        results = _run_tasks(plan, clock)
    upload = plan.upload
    if upload.push_to_hub and upload.hub_model_id and rank() == 0:
        state = open_model(plan.output_dir / "model")
        url = push_model(state, upload.hub_model_id, bool(upload.hub_private_repo), token=upload.hub_token)
        logger.info("Uploaded the model: %s", url)
    return results


def _run_tasks(plan: Plan, clock: float) -> dict[str, Any]:
    benchmark, model_dir = plan.benchmark, plan.output_dir / "model"
    num_tasks = len(benchmark.tasks)
    # The tasks that each call of `learn` gets.
    joint = method_info(plan.run.method).joint
    groups = [range(num_tasks)] if joint else [range(t, t + 1) for t in range(num_tasks)]

    classifier, results = _start(plan)
    done = len(results.history) if results else 0
    require(len(set(gathered([done]))) == 1, f"To resume, all machines must share the output_dir {plan.output_dir}.")
    if done == len(groups):
        logger.info("The run in %s is already finished.", plan.output_dir)
        return read_results(plan.output_dir)
    if done:
        before = read_results(plan.output_dir)["world_size"]
        require(before == world_size(), f"{plan.output_dir} was started with {before} processes, not {world_size()}.")
        logger.info("Resuming after task %d of %d.", done, num_tasks)
    barrier()  # every process has read the folder before the first one writes to it

    show = rank() == 0 and not plan.training.get("disable_tqdm")
    stopwatch = Stopwatch()
    with stopwatch.measure("eval"):
        evaluator = Evaluator(classifier, benchmark, show)
    progress = RunProgress(plan, groups[done:], resumed=results is not None, show=show)
    with progress, _tracking(plan, results) as tracking:
        if results is None:
            with stopwatch.measure("eval"):
                initial, zero_shot = evaluator.untrained()
            progress.finish_stage()
            seconds = {**stopwatch.seconds, "total": perf_counter() - clock}
            results = Results(
                plan.config, plan.defaults, benchmark.class_names, benchmark.test_sizes, initial, zero_shot, seconds
            )
            clock = perf_counter()
            if zero_shot is not None:
                logger.info("Zero-shot accuracy on all %d classes: %.1f%%", sum(map(len, results.tasks)), zero_shot)

        for group in groups[done:]:
            data = concatenate_datasets([benchmark.tasks[task]["train"] for task in group])
            heads = (
                [len(names) for names in benchmark.class_names]
                if joint and classifier.manifest.head.needs_task
                else None
            )
            before = classifier.state
            report = classifier.learn(
                data, callbacks=[progress, tracking], assess=False, heads=heads, skip_learned=False, report_to="none"
            )
            stopwatch = Stopwatch(report.seconds)
            with stopwatch.measure("eval"):
                row, saved_row = evaluator.after(group[-1])
                moved = _residuals(plan, classifier, before, group.start)
            progress.finish_stage()
            results.accuracy_matrix.append(row)
            results.history.append(
                asdict(report)
                | {
                    "seconds": {**stopwatch.seconds, "total": perf_counter() - clock},
                    "saved_model_accuracy": saved_row,
                    "residuals": moved,
                    "stored_images": classifier.manifest.stored_images,
                    "state_bytes": classifier.manifest.memory_bytes,
                    "peak_memory_bytes": peak_memory_bytes(classifier.backbone.device),
                }
            )
            clock = perf_counter()
            # The model goes second: it says how far the run has come, so it must never be ahead of the results.
            content = results.write(plan.output_dir, classifier.backbone.device)
            tracking.task_ended(content)
            if group == groups[-1] and rank() == 0:
                page, plots = run_page(content)
                write_together(plan.output_dir, {PAGE: page})
                tracking.run_ended(content, plots)
            accuracy = step_accuracy(saved_row[: group.stop], benchmark.test_sizes) or 0.0
            result = Result(
                public_name(benchmark.settings.dataset_name), accuracy, sum(benchmark.test_sizes[: group.stop])
            )
            classifier.state = classifier.state.with_result(result)
            classifier.save_pretrained(model_dir)
            logger.info("Task %d of %d: %.1f%% on %d classes", group.stop, num_tasks, accuracy, len(classifier.classes))
    return content


def _tracking(plan: Plan, results: Results | None) -> Tracking:
    args = training_arguments(plan.training, Hardware.choose(plan.training))
    targets = list(args.report_to or []) if rank() == 0 else []
    name = run_id(plan.output_dir, resumed=results is not None) if targets else ""
    return Tracking(targets, args, plan.config, name, results.history if results else [])


def _residuals(plan: Plan, classifier: ContinualClassifier, before: ModelState, task: int) -> dict[str, float] | None:
    samples = plan.benchmark.settings.residual_samples
    if not (task and samples and classifier.backbone.adapts):
        return None
    return residuals(classifier, before, plan.benchmark.tasks[task - 1]["test"], samples)


def _start(plan: Plan) -> tuple[ContinualClassifier, Results | None]:
    model_dir = plan.output_dir / "model"
    if not holds_model(model_dir):
        return ContinualClassifier.from_base(**asdict(plan.run), **plan.model.in_use(), **plan.training), None
    classifier = ContinualClassifier.from_pretrained(model_dir, **plan.training)
    results = Results.resumed(plan.output_dir, 1 if method_info(plan.run.method).joint else len(classifier.tasks))
    require(
        (results.tasks, results.test_sizes) == (plan.benchmark.class_names, plan.benchmark.test_sizes),
        f"{plan.output_dir} holds a run on other data: the classes or test images of the dataset have changed.",
    )
    return classifier, results
