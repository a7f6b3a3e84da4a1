import pytest
import torch
from torch.nn.functional import one_hot
from torch.testing import assert_close

from hf_nullspace import ContinualClassifier
from hf_nullspace.experiment.run import run
from hf_nullspace.heads.ranpac import Sums
from hf_nullspace.recipe_files import load_recipe
from tests.support import assert_identical, colours, scores, start


@pytest.mark.parametrize("width", [5, 25, 60])
def test_sums_added_in_parts_give_the_ridge_regression_on_all(width):
    torch.manual_seed(0)
    h, labels = torch.randn(40, width).relu(), torch.arange(40) // 10
    sums = Sums(torch.zeros(0, width), torch.zeros(0, 0))
    for rows in torch.arange(40).split([3, 17, 20]):
        sums = sums.add(h[rows], labels[rows], int(labels[rows].max()) + 1)
    expected = torch.linalg.solve(h.T @ h + 0.5 * torch.eye(width), h.T @ one_hot(labels).float())
    assert_close(sums.solve(0.5), expected.T, atol=1e-4, rtol=0)
    assert len(sums.rows_KM) == min(width, 40)


def test_only_the_first_task_trains_and_a_saved_model_goes_on(checkpoints, tasks, tmp_path):
    classifier, test = start(checkpoints["dinov2"], "ranpac", {"features": 300}), colours()["test"]
    assert classifier.learn(tasks[0]).steps > 0
    adapter = classifier.state.weights
    classifier.save_pretrained(tmp_path / "model")
    classifier = ContinualClassifier.from_pretrained(tmp_path / "model")
    assert [classifier.learn(task).steps for task in tasks[1:]] == [0, 0]
    assert_identical(classifier.state.weights, adapter)
    assert classifier.evaluate(test)["accuracy"] == 100
    assert scores(classifier, test["image"]).amax(1).mean() > 0.8

    classifier.remove_class("red")
    classifier.learn(tasks[0])
    assert classifier.classes[-1] == "red" and classifier.evaluate(test)["accuracy"] == 100


def test_a_run_with_a_text_tower_starts_from_zero_shot(clip, colours_on_disk, tmp_path):
    settings = {"model_name_or_path": clip, "dataset_name": colours_on_disk, "num_tasks": 2, "max_steps": 1}
    ranpac, plain = (
        run(load_recipe("quickstart", settings | {"method": method, "output_dir": str(tmp_path / method)}))
        for method in ("ranpac", "zero_shot")
    )
    assert ranpac["zero_shot"] == plain["zero_shot"] < ranpac["metrics"]["last"]
