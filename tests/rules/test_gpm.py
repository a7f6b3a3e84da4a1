"""GPM, SGP, TRGP and CGP."""

from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hf_nullspace import ContinualClassifier, UsageError, protect
from hf_nullspace.backbones.task_scaling import add_scaling, is_scaling
from hf_nullspace.backbones.task_view import viewing
from hf_nullspace.rules import create_rule
from hf_nullspace.rules.cgp import pools
from hf_nullspace.rules.layers import input_rows
from hf_nullspace.rules.probe import Probe
from hf_nullspace.subspace.spectrum import Spectrum
from tests.rules.support import dense, diagonal, features, one_layer
from tests.support import assert_identical, scores, start

AXES = torch.eye(4).double()


def random_tasks(seed, count=4):
    torch.manual_seed(seed)
    return [Spectrum.of_rows(torch.randn(5, 30) * torch.rand(30) ** 3) for _ in range(count)]


@pytest.mark.parametrize(("epsilon", "count"), [(0.6, 1), (0.9, 2), (0.97, 3)])
def test_the_energy_rule(epsilon, count):
    method = one_layer("gpm", 4, [features(9, 4, 1, 0)] * 2, epsilon=epsilon)
    assert_close(dense(method), diagonal(*[0] * count, *[1] * (4 - count)))


def test_the_fixed_share_rounds_up_and_stops_when_the_layer_is_full():
    assert len(one_layer("gpm", 768, [features(*range(1, 769))], share=0.01).operators()["0"].strength_K) == 8
    method = one_layer("gpm", 4, [features(4, 3, 2, 1)] * 3, share=0.5)
    assert not method.projectors(None)[0].operator(AXES).any()
    with pytest.raises(UsageError, match="Set share to null"):
        create_rule("gpm", {"share": 0.1, "epsilon": 0.9})


def test_the_threshold_rises_with_each_task_and_stops_at_the_rank():
    tasks = [features(9, 4, 1, 0)] * 3
    sizes = [len(one_layer("gpm", 4, tasks[:n], epsilon=0.6, epsilon_step=0.3).memory["0/strength"]) for n in (1, 2, 3)]
    assert sizes == [1, 2, 3]


def test_sgp_worked_numbers():
    old = {"features/basis": AXES[:, :1], "strength": torch.tensor([0.3]).double()}
    method = one_layer("sgp", 4, [features(1, 16, 4, 0)], old, epsilon=0.9, alpha=1)
    assert_close(dense(method), diagonal(0.3, 0, 1 / 3, 1))


@pytest.mark.parametrize("seed", range(5))
def test_sgp_never_protects_less_and_tends_to_gpm(seed):
    tasks = random_tasks(seed)
    strengths = [one_layer("sgp", 30, tasks[:n], alpha=1).memory["0/strength"] for n in (1, 2, 3, 4)]
    assert all((new[: len(old)] >= old).all() for old, new in pairwise(strengths))
    assert_close(dense(one_layer("sgp", 30, tasks, alpha=1e12)), dense(one_layer("gpm", 30, tasks)))


@pytest.mark.parametrize("name", ["gpm", "sgp", "trgp", "gpm+gpcns", "sgp+gpcns", "trgp+gpcns"])
@pytest.mark.parametrize("seed", range(3))
def test_every_operator_is_a_contraction_of_the_stated_form(name, seed):
    tasks = [(torch.randn(2, 30).double(), task) if "+" in name else task for task in random_tasks(seed, 3)]
    method = one_layer(name, 30, tasks)
    (basis, strength), P, G = vars(method.operators()["0"]).values(), dense(method), torch.randn(7, 30).double()
    exact = {"atol": 1e-10, "rtol": 0}
    assert_close(basis.T @ basis, torch.eye(len(strength)).double(), **exact)
    assert_close(P, P.T, **exact)
    assert strength.min() >= 0 and strength.max() <= 1 and torch.linalg.eigvalsh(P).sub(0.5).abs().max() < 0.5 + 1e-10
    assert (G @ P).norm() <= G.norm() and (G * (G @ P)).sum() >= 0
    assert_close(G @ P @ basis, G @ basis * (1 - strength), **exact)
    assert torch.allclose(P @ P, P) == (name in ("gpm", "trgp", "gpm+gpcns"))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(3, 4, 3, stride=2, padding=1),
        nn.Conv2d(3, 4, (2, 3), padding="same", dilation=2, padding_mode="reflect"),
        nn.Conv1d(3, 4, 3, stride=2),
        nn.Conv3d(3, 4, 2, padding=1),
    ],
)
def test_patches_give_autograds_gradient(layer):
    inputs = torch.randn(2, 3, *[7] * len(layer.kernel_size))
    outputs = layer(inputs)
    upstream = torch.randn_like(outputs)
    (grad,) = torch.autograd.grad(outputs, layer.weight, upstream)
    assert_close(
        upstream.movedim(1, -1).reshape(-1, 4).T @ input_rows(layer, inputs), grad.flatten(1), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("project", ["update", "both", "gradient"])
def test_old_outputs_survive_adamw_unless_only_the_gradient_is_projected(project):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(32, 2))
    optimizer, old, new = torch.optim.AdamW(model.parameters(), 0.01), torch.randn(2, 3, 4, 4), torch.randn(9, 3, 4, 4)
    protect(model, optimizer, "gpm", epsilon=1, project=project).end_task([old], lambda x: model(x).square().mean())
    before = model.eval()(old), model(new)
    model.train()
    for _ in range(20):
        model(new).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
    assert torch.allclose(model.eval()(old), before[0], atol=1e-4) == (project != "gradient")
    assert not torch.allclose(model(new), before[1], atol=0.01)


def test_gradients_in_place_of_features():
    layer, inputs = nn.Linear(3, 1, bias=False), torch.eye(3)
    for source, count in {"features": 3, "gradients": 1}.items():
        handle = protect(layer, torch.optim.SGD(layer.parameters()), "gpm", memory=False, source=source)
        handle.end_task([inputs], lambda x: layer(x).sum())
        assert len(handle.method.operators()[""].strength_K) == count


def test_a_nan_input_names_the_layer_and_changes_nothing():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    handle = protect(model, torch.optim.SGD(model.parameters()), "gpm")
    model[0].bias.data[0] = torch.nan
    with pytest.raises(UsageError, match="inputs of 1"):
        handle.end_task([torch.ones(2, 3)], lambda x: model(x).sum())
    assert handle.state_dict() == {"num_tasks": 0}


def test_trgp_worked_numbers():
    method = one_layer("trgp", 4, [features(5, 0.2, 4, 0.8)], {"features/basis": AXES[:, :2]}, epsilon=0.85)
    assert_close(method.memory["0/features/basis"].abs(), AXES[:, :3])
    assert method.memory["0/columns/0"].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("gradient", "least", "region"),
    [
        ([1, 0, 0, 0], 0.99, [0]),
        ([0, 0, 0, 1], 0, []),
        ([0, 0, 0, 0], 0, []),
        ([3, 2, 4, 0], 0.5, [2, 0]),
        ([1, 2, 4, 0], 0.5, [2]),
        ([1, 2, 4, 0], 0, [2, 1]),
    ],
)
def test_trust_regions(gradient, least, region):
    method = one_layer("trgp", 4, [features(*axis) for axis in AXES[:3].tolist()], min_overlap=least)
    assert method.region("0", torch.tensor([gradient]).double()) == region


@pytest.mark.parametrize("layer", [nn.Linear(8, 3), nn.Conv2d(2, 3, 2)])
def test_a_scaled_layer_computes_the_papers_weight(layer):
    torch.manual_seed(0)
    inputs = torch.randn(5, 8) if isinstance(layer, nn.Linear) else torch.randn(5, 2, 3, 3)
    plain, basis = layer(inputs), torch.linalg.qr(torch.randn(8, 4)).Q
    columns = [torch.tensor([0, 1]), torch.tensor([1, 3])]
    add_scaling(layer, 2, basis, columns)
    assert torch.equal(layer(inputs), plain)

    weight = effective = layer.weight.flatten(1)
    for indices, scale in zip(columns, layer.task_scaling.scales.values(), strict=True):
        scale.data.normal_()
        effective = effective + weight @ basis[:, indices] @ (scale - torch.eye(2)) @ basis[:, indices].T
    rows = layer(inputs).movedim(1, -1).reshape(-1, 3)
    assert_close(rows, input_rows(layer, inputs) @ effective.T + layer.bias)
    with viewing(1):
        assert torch.equal(layer(inputs), plain)


def test_trgp_on_adapters_scores_each_task_under_its_own_weights(clip, tasks, tmp_path):
    classifier, images = start(clip, "trgp", bf16=False, weight_decay=0.1), tasks[0]["test"]["image"]
    classifier.learn(tasks[0]), classifier.learn(tasks[1])
    second = {key: tensor for key, tensor in classifier.state.weights.items() if ".scales." in key}
    assert second and not any(torch.equal(Q, torch.eye(len(Q))) for Q in second.values())
    report = classifier.learn(tasks[2])
    assert all(sorted(region) == [0, 1] for region in report.method["trust_regions"].values())
    assert_identical({key: classifier.state.weights[key] for key in second}, second)

    classifier.save_pretrained(tmp_path)
    scaled = scores(classifier, images)
    assert_identical(scores(ContinualClassifier.from_pretrained(tmp_path), images), scaled)
    read = classifier.backbone.read(images)
    own = classifier.state.logits(read)
    for key in list(filter(is_scaling, classifier.state.weights)):
        del classifier.state.weights[key]
    classifier.backbone.load_weights(classifier.state.weights)
    same = (classifier.state.logits(read) == own).all(0)
    assert same.tolist() == [True] * 2 + [False] * 4  # the first task alone uses the plain weights


def test_cgp_pools_chains_of_similar_classes():
    prototypes = torch.tensor([[1.0, 0, 0], [0, 0, 1], [0, 1, 0], [-1, -1, 0], [0, 0, 0]])
    assert pools(prototypes, 0.5) == [[0, 2, 3], [1], [4]]
    assert pools(prototypes, 0.8) == [[0], [1], [2], [3], [4]]


def test_cgp_measures_right_answers_or_else_all_of_a_class():
    model = nn.Sequential(nn.Linear(6, 2))
    batch = {"x": torch.eye(6)[:5], "labels": torch.tensor([0, 0, 0, 1, 1])}
    answers = torch.eye(2)[[1, 0, 0, 0, 0]]  # the first image of class 0 is wrong, and so is all of class 1
    probe = Probe(model, lambda samples: [batch], lambda batch: model(batch["x"]).sum(), lambda batch: answers)
    for samples, kept in {5: [1, 0, 0, 0, 0, 1], 1: [1, 0, 1, 0, 1, 1]}.items():
        method = create_rule("cgp", {"samples": samples})
        method.before_task(model)
        method.end_task(probe)
        assert_close(dense(method), diagonal(*kept))
