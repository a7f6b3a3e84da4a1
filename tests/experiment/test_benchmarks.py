"""Each class-incremental benchmark, on generated data with the columns, splits and faults of the Hub's copy."""

import numpy as np
import pytest
import torch
from datasets import ClassLabel, Dataset, Features, Image, Value

from hf_nullspace import ContinualClassifier, UsageError
from hf_nullspace.data.splits import resolve_order, split_by_permutation
from hf_nullspace.experiment.plan import make_plan
from hf_nullspace.experiment.run import run
from hf_nullspace.recipe_files import load_recipe, shipped_recipes
from tests.support import QUICK, colour_image, features_of

METHODS = [
    "moe4adapters",
    "moe4adapters+dmnsp",
    "rapf",
    "clap4clip",
    "proof",
    "dmnsp",
    "gpm",
    "trgp",
    "gpcns",
    "soft_nullspace",
]
BENCHMARKS = ["cifar100", "tinyimagenet", "imagenet_r", "cub200", "cars"]


def tiny_imagenet_labels():
    """The 18 altered ids among made-up ones, such that 'n02666347' is the Hub's spelling of class 59, the abacus."""
    repairs = load_recipe("tinyimagenet/dmnsp").values["rename_classes"]
    below = sum(true < "n02666196" for true in repairs.values())
    plain = [f"n{1_000_000 + n:08}" for n in range(59 - below)]
    return sorted([*repairs, *plain, *(f"n{9_000_000 + n:08}" for n in range(182 - len(plain)))])


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("copies"), np.random.default_rng(0)

    def write(name, split, columns, features, image="image"):
        count = len(next(iter(columns.values())))
        images = [
            colour_image("red", rng, rng.integers(8, 40, 2)).convert("RGB" if n % 7 else "L") for n in range(count)
        ]
        data = Dataset.from_dict({image: images, **columns}, Features({image: Image(), **features}))
        data.to_parquet(root / name / "data" / f"{split}-00000-of-00001.parquet")

    cifar = [f"thing_{n}" if n != 26 else "cra" for n in range(100)]
    labelled = {
        "tinyimagenet": (tiny_imagenet_labels(), "valid"),
        "cub200": ([f"{n + 1:03}.Black_footed_Albatross_{n}" for n in range(200)], "test"),
        "cars": ([f"{n} General Hummer SUV 2000" for n in range(196)], "test"),
    }
    for split in ("train", "test"):
        features = {"fine_label": ClassLabel(names=cifar), "coarse_label": ClassLabel(20)}
        write("cifar100", split, {"fine_label": [*range(100)], "coarse_label": [0] * 100}, features, "img")
    for name, (names, test) in labelled.items():
        for split in ("train", test):
            write(name, split, {"label": [*range(len(names))]}, {"label": ClassLabel(names=names)})
    ids = np.empty(1000, int)
    ids[np.random.RandomState(1993).permutation(1000)] = np.arange(1000) % 200  # so that each class has a test image
    columns = {"wnid": [f"n{1_443_537 + n:08}" for n in ids], "class_name": [f"kind_{199 - n}" for n in ids]}
    write("imagenet_r", "test", columns, dict.fromkeys(columns, Value("string")))
    return root


@pytest.fixture
def recipe(copies, clip, tmp_path):
    def recipe(name, **overrides):
        data = {"dataset_name": str(copies / name.split("/")[0]), "output_dir": str(tmp_path / "out")}
        return load_recipe(name, {"model_name_or_path": clip, "disable_tqdm": True} | data | overrides)

    return recipe


@pytest.mark.parametrize(
    ("name", "sizes", "first"),
    [
        ("cifar100", [10] * 10, ["thing_87", "thing_0"]),
        ("tinyimagenet", [100] + [20] * 5, ["Persian cat", "stick insect", "goldfish", "kimono"]),
        ("imagenet_r", [20] * 10, [f"kind {199 - n}" for n in (168, 136, 51)]),
        ("cub200", [20] * 10, [f"Black footed Albatross {n}" for n in (168, 136, 51)]),
        ("cars", [28] * 7, [f"{n} General Hummer SUV 2000" for n in (59, 134, 162)]),
    ],
)
def test_a_benchmark_runs_end_to_end(name, sizes, first, recipe, tmp_path):
    results = run(recipe(f"{name}/dmnsp", max_steps=1, residual_samples=0))
    assert [len(task) for task in results["tasks"]] == sizes == results["test_sizes"]
    assert results["tasks"][0][: len(first)] == first and results["metrics"]["fwt"] is not None
    assert ("crab" in np.concatenate(results["tasks"])) == (name == "cifar100")
    assert run(load_recipe(str(tmp_path / "out/recipe.yaml"))) == results


@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_method_has_a_recipe_whose_settings_fit(name, recipe):
    assert {f"{name}/{method}" for method in METHODS} <= shipped_recipes().keys()
    small = {"max_classes": 4, "num_tasks": 2, "initial_classes": None}
    assert [make_plan(recipe(f"{name}/{method}", **small)).run.method for method in METHODS] == METHODS


def test_tiny_imagenet_repairs_its_ids_before_it_ranks_them(recipe):
    values, plan = recipe("tinyimagenet/dmnsp").values, make_plan(recipe("tinyimagenet/dmnsp", num_tasks=21))
    assert sum(position * class_id for position, class_id in enumerate(values["class_order"])) == 2031380
    assert len(values["rename_classes"]) == 18 and [len(t) for t in plan.benchmark.class_names] == [100] + [5] * 20

    task = next(
        task["train"]
        for task, names in zip(plan.benchmark.tasks, plan.benchmark.class_names, strict=True)
        if "abacus" in names
    )
    image = task[task["label"][:].index(task.features["label"].str2int("abacus"))]["image"]
    original = Dataset.from_parquet(f"{values['dataset_name']}/data/train-00000-of-00001.parquet")
    assert image.tobytes() == original[tiny_imagenet_labels().index("n02666347")]["image"].tobytes()


def test_the_seeded_orders_and_imagenet_rs_split_are_the_stated_ones():
    assert [resolve_order(1993, [""] * n)[:3] for n in (100, 196, 200)] == [
        [68, 56, 78],
        [59, 134, 162],
        [168, 136, 51],
    ]
    splits = split_by_permutation(Dataset.from_dict({"row": range(30000)}), 1993)
    assert (len(splits["train"]), len(splits["test"])) == (24000, 6000)
    assert {6123, 27158, 11067, 2888, 1640} <= set(splits["train"]["row"][:])


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("cub200", {"expected_train_images": 5994}, "expected_train_images=5994, but .* has 200"),
        ("cars", {"expected_classes": 200}, "expected_classes=200, but .* has 196"),
        ("imagenet_r", {"name_column": "name"}, "Unknown name_column"),
        ("tinyimagenet", {"wordnet_names": ["goldfish"]}, "these are WordNet ids"),
    ],
)
def test_a_copy_that_does_not_fit_is_refused(name, overrides, message, recipe):
    with pytest.raises(UsageError, match=message):
        make_plan(recipe(f"{name}/dmnsp", **overrides))


def test_residuals_are_the_weight_change_on_the_last_tasks_inputs(clip, colours_on_disk, tmp_path):
    settings = QUICK | {"model_name_or_path": clip, "dataset_name": colours_on_disk, "class_order": 0, "num_tasks": 2}
    recipes = [
        load_recipe(f"cifar100/{name}", settings | {"output_dir": str(tmp_path / name), "bf16": False})
        for name in ("finetune", "gpm")
    ]
    free, protected = (run(recipe)["residuals"] for recipe in recipes)
    layer = "vision_model.encoder.layers.1.mlp.nullspace_up.default"
    assert free[0] is None and len(free[1]) == 6 and sum(protected[1].values()) < sum(free[1].values())

    old, new = (ContinualClassifier.from_pretrained(tmp_path / "finetune" / name) for name in ("model/undo", "model"))
    before, after, seen = old.backbone.base.get_submodule(layer), new.backbone.base.get_submodule(layer), []
    before.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    features_of(old, make_plan(recipes[0]).benchmark.tasks[0]["test"]["image"])
    inputs = torch.cat(seen)
    assert free[1][layer] == pytest.approx(
        float((inputs @ (after.weight - before.weight).detach().T).norm() / inputs.norm()), rel=1e-3
    )
