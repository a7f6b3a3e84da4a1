import pytest
import torch
from torch import nn
from torch.nn.functional import normalize
from torch.testing import assert_close

from hf_nullspace.heads.proof import Fusion, SummedProjection, herd
from tests.support import assert_identical, start


def one_image_at_a_time(fusion, image, classes, context):
    tokens = torch.cat([image[None], classes, context])
    weights = (fusion.query(tokens) @ fusion.key(tokens).T / tokens.shape[1] ** 0.5).softmax(1)
    fused = fusion.norm(tokens + fusion.output(weights @ fusion.value(tokens)))
    return fused[1 : 1 + len(classes)] @ fused[0]


@pytest.mark.parametrize("seed", range(3))
def test_fusion_is_attention_over_each_images_own_sequence(seed):
    torch.manual_seed(seed)
    fusion, (images, classes, context) = Fusion(8).double().eval(), torch.randn(3, 6, 8).double()
    scores = fusion(images, classes, context)
    expected = torch.stack([one_image_at_a_time(fusion, image, classes, context) for image in images])
    assert_close(scores, expected)
    assert_close(*(torch.autograd.grad(table.sin().sum(), list(fusion.parameters())) for table in (scores, expected)))
    order = torch.randperm(6)
    assert_close(fusion(images, classes[order], context.flip(0)), scores[:, order])


@pytest.mark.parametrize("trains_old", [True, False])
def test_one_sum_trains_as_a_projection_for_each_task_does(trains_old):
    torch.manual_seed(0)
    layers, inputs = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)).requires_grad_(trains_old), torch.randn(5, 4)
    old = sum(torch.cat([layer.weight, layer.bias[:, None]], 1) for layer in layers).detach()
    torch.manual_seed(1)
    layers.append(nn.Linear(4, 4))
    torch.manual_seed(1)
    summed = SummedProjection(4, old.clone(), 2, trains_old)

    def separate(rows):
        return sum(layer(rows) for layer in layers)

    for model, forward in ((layers, separate), (summed, summed)):
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.05)
        for _ in range(5):
            forward(inputs).sin().mean().backward()
            optimizer.step(), optimizer.zero_grad()
    assert_close(summed(inputs), separate(inputs))
    assert torch.equal(summed.frozen, old) != trains_old


def test_herding():
    angles = torch.tensor([-0.9, 0.5, 0.1, -0.35, 0.65])
    rows = torch.stack([angles.cos(), angles.sin()], 1) * torch.arange(1, 6)[:, None]
    assert herd(rows, 3).tolist() == [2, 3, 1] == herd(rows, 5)[:3].tolist()
    rows = torch.randn(30, 5)
    unit = normalize(rows, dim=1)
    assert herd(rows, 1) == (unit - unit.mean(0)).norm(dim=1).argmin() and len(herd(rows, 30).unique()) == 30


def test_old_context_and_prototypes_stay_despite_weight_decay(clip, tasks):
    classifier = start(clip, "proof")
    classifier.learn(tasks[0])
    first = classifier.state.open_head().memory
    classifier.learn(tasks[1])
    second = classifier.state.open_head().memory
    assert_identical([second["/context"][:3], second["/prototypes"][:2]], [first["/context"], first["/prototypes"]])
    assert len(second["/context"]) == 6 and second["/log_scale"] != first["/log_scale"]
    assert classifier.manifest.preprocessing.resize == (32, 32)
