import pytest

from hf_nullspace import UsageError
from hf_nullspace.classifier.parts import all_method_args
from hf_nullspace.config import LEARNING_DEFAULTS
from hf_nullspace.recipe_files import load_recipe, shipped_recipes
from hf_nullspace.registry import with_defaults
from tests.support import SIGLIP


def test_cifar100_has_the_published_order_and_settings():
    values = LEARNING_DEFAULTS | load_recipe("cifar100/dmnsp").values
    assert sorted(values["class_order"]) == list(range(100))
    assert sum(position * class_id for position, class_id in enumerate(values["class_order"])) == 235451
    assert (values["learning_rate"], values["num_train_epochs"], values["per_device_train_batch_size"]) == (
        1e-3,
        4,
        128,
    )


@pytest.mark.parametrize("name", [name for name in shipped_recipes() if "/" in name and "small" not in name])
def test_recipes_have_their_method_its_settings_and_their_benchmarks_model(name):
    values, (benchmark, method) = load_recipe(name).values, name.split("/")
    nets = {"split_cifar100": "alexnet", "cifar100_superclass": "lenet", "split_miniimagenet": "resnet18"}
    nets |= dict.fromkeys(["signs", "birds", "four_domains"], "facebook/dinov2-small")
    nets["cifar100_in21k"] = "timm/vit_base_patch16_224.augreg_in21k"
    model = SIGLIP if name == "cifar100/nullspace_lora" else nets.get(benchmark, "openai/clip-vit-base-patch16")
    assert (values["method"], values["model_name_or_path"]) == (method, model)
    given = with_defaults(method, model, values)
    assert all_method_args(method, given["head"], given["method_args"]).items() >= values.get("method_args", {}).items()


def test_a_file_extends_a_shipped_recipe_and_flags_come_last(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: cifar100/dmnsp\nseed: 1\nmethod_args: {zeta: 5}\n")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\nseed: 2\nnum_tasks: 20\nmethod_args.p: 0.05\n")
    values = load_recipe(str(tmp_path / "mine.yaml"), {"num_tasks": "50", "method_args.q": "0.1"}).values
    assert (values["seed"], values["num_tasks"]) == (2, "50")
    assert values["method_args"] == {"p": 0.05, "q": "0.1", "zeta": 5, "scope": "dynamic", "project": "gradient"}


def test_an_override_drops_what_was_tied_to_the_old_value():
    recipe = load_recipe("cifar100/dmnsp", {"dataset_name": "digits", "method": "gpcns"})
    assert not {"expected_classes", "expected_test_images", "label_column", "method_args"} & recipe.values.keys()
    assert recipe.hints["label_column"] == "fine_label"
    assert "model_revision" not in load_recipe("quickstart", {"model_name_or_path": "other"}).values
    assert "expected_classes" in load_recipe("cifar100/dmnsp", {"dataset_name": "uoft-cs/cifar100"}).values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "over 1,048,576 values",
        ),
        ("class_order: &a [*a]", "over 1,048,576 values"),
        ("class_order: " + "[" * 5000, "not valid YAML"),
        ("seed: !!int x", "not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("extends: [" + "quickstart, " * 100 + "]", "more than 64 files"),
        ("extends: ~nobody-of-this-name/a", "Unknown recipe"),
    ],
    ids=lambda value: value[:20],
)
def test_a_small_file_cannot_ask_for_unbounded_work(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_recipe(str(tmp_path / "a.yaml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(encoding, tmp_path):
    (tmp_path / "a.yaml").write_bytes("learning_rate: 1e-3  # é\r\nclass_order: [no, 007]\r\n".encode(encoding))
    assert load_recipe(str(tmp_path / "a.yaml")).values == {"learning_rate": 0.001, "class_order": ["no", "007"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "'seed' is repeated"),
        ("seed: [1", "not valid YAML"),
        ("seed:\xa01\nnum_tasks: 2", "no-break spaces"),
        ("- a", "key: value"),
        ("", "key: value"),
        ("extends: a.yaml", "extends itself"),
        ("extends: absent.yaml", "absent.yaml does not exist"),
        ("extends: cifar100/dmsnp", "Did you mean 'cifar100/dmnsp'"),
        ("method_args: 3", "must be a mapping"),
        ("#" * (2**20 + 1), "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_are_named(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_recipe(str(tmp_path / "a.yaml"))
