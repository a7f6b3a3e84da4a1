"""A published figure stands only beside a run that follows its protocol."""

import pytest

from hf_nullspace.classifier.parts import all_method_args
from hf_nullspace.config import RunSettings
from hf_nullspace.experiment.plan import default_settings
from hf_nullspace.experiment.sweep import expand
from hf_nullspace.recipe_files import load_recipe, shipped_recipes
from hf_nullspace.registry import with_defaults
from hf_nullspace.reporting.published import paper_tables, published
from hf_nullspace.reporting.runs import Run


def full_run(values, world_size=1):
    """The results that a recipe's values would lead to on the real data."""
    method, model = values["method"], values["model_name_or_path"]
    defaults, given = default_settings(RunSettings(model, method=method)), with_defaults(method, model, values)
    config = defaults | given | {"method_args": all_method_args(method, given["head"], given["method_args"])}
    history = [{"images_per_class": {"all": values["expected_train_images"]}}]
    sizes = {"tasks": [["a"] * values["expected_classes"]], "test_sizes": [values.get("expected_test_images", 1)]}
    return Run(
        method,
        config,
        accuracy_matrix=[[1]],
        metrics={},
        history=history,
        defaults=defaults,
        world_size=world_size,
        **sizes,
    )


@pytest.mark.parametrize(
    ("recipe", "changes", "expected"),
    [
        ("cifar100/dmnsp", {"seed": 5, "run_name": "x"}, {"avg": 87.59, "last": 79.94}),
        ("cifar100/dmnsp", {"num_tasks": 50, "method_args.q": 0.05}, {"avg": 83.31, "last": 73.58}),
        ("cifar100/dmnsp", {"model_name_or_path": "google/siglip-base-patch16-224"}, None),
        ("cifar100/dmnsp", {"num_train_epochs": 1}, None),
        ("cifar100/dmnsp", {"class_order": 1993}, None),
        ("cifar100/dmnsp", {"max_train_per_class": 100}, None),
        ("cifar100/dmnsp", {"method_args.samples": 8}, None),
        ("cifar100/dmnsp", {"per_device_train_batch_size": 64}, None),
        ("cifar100/dmnsp", {"expected_test_images": 2000}, None),
        ("split_cifar100/gpcns", {}, {"acc": 74.40, "bwt": -2.16}),
        ("split_cifar100/gpcns", {"method_args.scaling": False}, {"acc": 73.46, "bwt": -3.08}),
        ("split_cifar100/gpcns", {"eval_batch_statistics": False}, None),
        ("cifar100_superclass/gpcns", {}, None),
        ("cifar100_superclass/gpcns", {"scramble_pixels": True}, {"acc": 58.50, "bwt": -1.86}),
    ],
)
def test_which_runs_have_one(recipe, changes, expected):
    figure = published(full_run(load_recipe(recipe, changes).values))
    assert (figure and figure.metrics) == expected


def test_the_global_batch_counts():
    values = load_recipe("cifar100/dmnsp").values
    assert published(full_run(values | {"per_device_train_batch_size": 64}, 2)) and not published(full_run(values, 2))


def test_the_shipped_sweeps_reach_every_published_figure():
    jobs = expand(list(shipped_recipes(sweeps=True)), {}, {"seed": 0})
    reached = {
        (job.name.split("/")[0], *figure.metrics.values())
        for job in jobs
        if "expected_train_images" in job.values() and (figure := published(full_run(job.values())))
    }
    assert reached == {(table["benchmark"], *row[2:]) for table in paper_tables() for row in table["rows"]}
