import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoModel

from hf_nullspace import UsageError
from hf_nullspace.backbones.conv.layers import Dropout, EarlyProjectedLinear
from hf_nullspace.backbones.conv.trunks import Trunk
from hf_nullspace.backbones.task_view import viewing
from hf_nullspace.models import ConvNet, ConvNetConfig
from hf_nullspace.subspace.projector import Thin
from tests.support import features_of, python, scores, start


@pytest.mark.parametrize(
    ("name", "sizes", "total", "squares", "gain"),
    [
        ("alexnet", [10] * 10, 6_713_216, 5_839_104, 1),
        ("lenet", [5] * 20, 3_036_500, 11_135_625, 6**0.5),
        ("resnet18", [5] * 20, 1_237_140, 8_983_929, 1),
    ],
)
def test_parameter_counts_and_initialisation(name, sizes, total, squares, gain):
    model = ConvNet(ConvNetConfig(name, sizes))
    assert model.num_parameters() == total
    for trunk in (model.trunk, start(name, "finetune").backbone.trunk):
        weights = [module.weight for module in trunk.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
        assert sum(weight[0].numel() ** 2 for weight in weights) == squares
        assert all(0.97 * gain < weight.abs().max() * weight[0].numel() ** 0.5 <= gain + 1e-6 for weight in weights)
    size = 84 if name == "resnet18" else 32
    assert model.eval()(torch.zeros(1, 3, size, size)).logits.shape == (1, 100)


def test_alexnet_and_lenet_compute_what_torchs_own_layers_do():
    torch.manual_seed(0)
    functional, images = nn.functional, 30 * torch.randn(4, 3, 32, 32)
    alexnet, lenet, a, b = Trunk("alexnet").eval(), Trunk("lenet"), images, images
    for layer in (alexnet.conv1, alexnet.conv2, alexnet.conv3):
        a = functional.max_pool2d(functional.batch_norm(layer(a), None, None, training=True).relu(), 2)
    for layer in (alexnet.fc1, alexnet.fc2):
        a = functional.batch_norm(layer(a.flatten(1)), None, None, training=True).relu()
    for layer in (lenet.conv1, lenet.conv2):
        b = functional.max_pool2d(functional.local_response_norm(layer(b).relu(), 4, 0.001 / 9, 0.75, 1), 3, 2, 1)
    assert_close(alexnet(images), a, atol=1e-3, rtol=0)
    assert_close(lenet(images), lenet.fc2(lenet.fc1(b.flatten(1)).relu()).relu(), atol=1e-4, rtol=1e-4)


def test_scrambling_reads_channel_first_values_as_channel_last():
    trunk, image, seen = Trunk("lenet", scramble=True), torch.arange(3072.0).view(1, 3, 32, 32), []
    trunk.conv1.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0][0]))
    trunk(image), trunk(image.contiguous(memory_format=torch.channels_last))
    c, h, w = torch.meshgrid(torch.arange(3), torch.arange(32), torch.arange(32), indexing="ij")
    assert all(torch.equal(pixels, (96 * h + 3 * w + c).float()) for pixels in seen)


@pytest.mark.parametrize("p", [0.2, 0.5])
def test_dropout_has_the_right_rate_and_scale(p):
    torch.manual_seed(0)
    outputs = Dropout(p)(torch.ones(9, 7, 51, 51).contiguous(memory_format=torch.channels_last))
    assert outputs.unique().tolist() == [0, 1 / (1 - p)]
    assert all((outputs.flatten()[n::4] == 0).float().mean() == pytest.approx(p, abs=0.01) for n in range(4))


def test_projecting_the_inputs_is_projecting_the_gradient():
    torch.manual_seed(0)
    layer, inputs = EarlyProjectedLinear(20, 30), torch.randn(5, 20, requires_grad=True)
    operator = Thin(torch.linalg.qr(torch.randn(20, 4)).Q, torch.rand(4))
    plain = torch.autograd.grad(layer(inputs).sin().sum(), [inputs, layer.weight])
    layer.operator = operator
    assert_close(torch.autograd.grad(layer(inputs).sin().sum(), [inputs, layer.weight]), (plain[0], operator(plain[1])))


def test_stored_statistics_are_those_of_the_tasks_images(tasks):
    classifier = start("alexnet", "gpm")
    for index, task in enumerate(tasks[:2]):
        classifier.learn(task)
        images, embeddings = task["train"]["image"][:], []
        for batch_statistics in (True, False):
            with viewing(index, batch_statistics):
                embeddings.append(features_of(classifier, images))
        assert_close(*embeddings, atol=1e-2, rtol=0)


LOAD = """
import sys, torch
import hf_nullspace.models
from transformers import AutoImageProcessor, AutoModel, AutoModelForImageClassification
from PIL import Image
for folder in sys.argv[1:]:
    inputs = AutoImageProcessor.from_pretrained(folder)(Image.open("a.png"), return_tensors="pt")
    models = [kind.from_pretrained(folder) for kind in (AutoModel, AutoModelForImageClassification)]
    logits = [[model(**inputs, task=task).logits for task in (None, 0, 1)] for model in models]
    torch.save([logits, models[0].config.id2label], f"{folder}.pt")
"""


def test_a_saved_net_loads_through_both_auto_classes(tasks, tmp_path):
    image, expected = tasks[1]["test"]["image"][0].resize((50, 40)), {}
    image.save(tmp_path / "a.png")
    for name, method in {"alexnet": "trgp", "lenet": "gpcns", "resnet18": "finetune"}.items():
        classifier = start(
            name, method, {"min_overlap": 0} if method == "trgp" else {}, scramble_pixels=name == "lenet"
        )
        classifier.learn(tasks[0], assess=False), classifier.learn(tasks[1], assess=False)
        classifier.save_pretrained(tmp_path / name)
        expected[name] = torch.cat([scores(classifier, [image], task) for task in (0, 1)])
    python("-c", LOAD, *expected, cwd=tmp_path)

    for name, table in expected.items():
        (first, second), labels = torch.load(tmp_path / f"{name}.pt")
        assert_close(first, second, atol=0, rtol=0)
        assert_close(torch.cat(first[1:]).softmax(1), table, atol=1e-4, rtol=0)
        assert_close(first[0], torch.maximum(first[1], first[2]))
        assert labels == dict(enumerate(classifier.classes))
    with pytest.raises(UsageError, match="not among 0 to 1"):
        AutoModel.from_pretrained(tmp_path / "lenet")(torch.zeros(1, 3, 32, 32), task=2)
