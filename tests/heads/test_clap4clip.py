import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close
from transformers import TrainerCallback

from hf_nullspace.heads.clap4clip import CLAP4CLIPConfig, Model, TaskGaussian, kl_to_standard
from tests.support import assert_identical, start


def model_of(texts, **settings):
    torch.manual_seed(0)
    return Model(CLAP4CLIPConfig(**settings), texts, torch.tensor([0, 0, 1, 1, 1]), 10.0).eval()


@pytest.fixture
def texts():
    return normalize(torch.randn(5, 3, 16, generator=torch.Generator().manual_seed(1)), dim=2)


def test_the_alignment_layer_has_the_published_size():
    assert sum(p.numel() for p in model_of(torch.zeros(5, 1, 512)).alignment.parameters()) == 4_204_032


def test_the_gaussian_heads(texts):
    head = TaskGaussian(texts)
    assert_close(head.mean.weight, head.mean.weight.T)
    assert torch.linalg.eigvalsh(head.mean.weight).min() > -1e-6 and torch.linalg.matrix_rank(head.mean.weight) == 5
    assert not TaskGaussian(texts[:, :1]).deviation.weight.any()
    head.deviation.weight.data.zero_()
    head.deviation.bias.data = torch.tensor([0.0, -99]).repeat(8)
    assert head(texts[:, 0])[1][0, :2].tolist() == pytest.approx([0.693454, 0.001], abs=1e-6)


def test_the_kl_term():
    assert kl_to_standard(torch.zeros(2, 3), torch.ones(2, 3)) == 0
    mean, deviation, Normal = torch.randn(4, 3), torch.rand(4, 3) + 0.1, torch.distributions.Normal
    expected = torch.distributions.kl_divergence(Normal(mean, deviation), Normal(0, 1)).sum(1).mean()
    assert_close(kl_to_standard(mean, deviation), expected)


def test_a_class_ignores_the_contexts_order_and_other_tasks(texts):
    context, other = torch.randn(6, 16), torch.cat([texts[:2], -texts[2:]])
    aligned = model_of(texts).distributions(context)[0]
    assert_close(model_of(texts).distributions(context.flip(0))[0], aligned)
    assert_close(model_of(other).distributions(context)[0][:2], aligned[:2])
    assert not torch.allclose(model_of(texts).distributions(context[:3])[0], aligned)


def test_the_head_is_the_mean_of_the_sampled_logits(texts):
    model, images = model_of(texts, draws=40_000), normalize(torch.randn(4, 16), dim=1)
    assert_close(model(images[:, None], torch.arange(4))["logits"], model.head(images)(images), atol=0.15, rtol=0)


def test_each_stage_trains_its_own_parts_and_the_memory_is_balanced(clip, tasks):
    class Changes(TrainerCallback):
        def __init__(self):
            self.stages = []

        def on_train_begin(self, args, state, control, model, **kwargs):
            self.before = {name: p.clone() for name, p in model.named_parameters()}

        def on_train_end(self, args, state, control, model, **kwargs):
            moved = [name for name, p in model.named_parameters() if not torch.equal(p, self.before[name])]
            parts = {name[: len("heads.0")] for name in moved}
            self.stages.append((parts, args.learning_rate, model.alignment.training))

    classifier, changes = start(clip, "clap4clip", {"capacity": 13}), Changes()
    classifier.learn(tasks[0])
    first = classifier.state.open_head().memory
    classifier.learn(tasks[1], callbacks=[changes])
    second = classifier.state.open_head().memory

    assert changes.stages == [({"alignme", "heads.1"}, 0.01, True), ({"heads.0", "heads.1"}, 0.001, False)]
    assert [memory["/labels"].bincount().tolist() for memory in (first, second)] == [[6, 6], [3] * 4]
    assert_identical(second["/images"][:6], first["/images"][[0, 1, 2, 6, 7, 8]])
    assert second["/texts"].shape[1] == 18 and not torch.equal(*second["/images"].unbind(1))
