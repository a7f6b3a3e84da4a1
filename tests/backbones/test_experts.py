import pytest
import torch
from peft import PeftModel, get_peft_model
from torch.testing import assert_close
from transformers import AutoModel, CLIPConfig, CLIPModel

from hf_nullspace import NullSpaceAdapterConfig, UsageError, protect
from hf_nullspace.backbones.bottleneck import AdaptedMLP
from hf_nullspace.backbones.experts import Router
from tests.backbones.test_adapter import adapted, logits
from tests.support import assert_identical, start


def gates(model):
    seen = {}
    for name, module in model.named_modules():
        if isinstance(module, Router):
            module.register_forward_hook(
                lambda router, inputs, output, name=name: seen.update({name: (inputs[0], output)})
            )
    logits(model)
    return seen


def test_vit_b16_has_the_published_number_of_parameters():
    with torch.device("meta"):
        model = get_peft_model(CLIPModel(CLIPConfig()), NullSpaceAdapterConfig(experts=2))
    assert model.get_nb_trainable_parameters()[0] == 4_027_392


def test_untrained_experts_change_nothing_and_only_up_has_a_gradient(checkpoint):
    base = AutoModel.from_pretrained(checkpoint)
    expected = logits(base)
    model = get_peft_model(base, NullSpaceAdapterConfig(experts=2)).eval()
    assert_close(logits(model), expected)
    assert all((output == 0.5).all() for _, output in gates(model).values())
    logits(model.train()).square().sum().backward()
    assert all(p.grad.any() == ("nullspace_up" in name) for name, p in model.named_parameters() if p.requires_grad)


def test_the_mixture_is_the_gated_sum_of_separate_adapters(checkpoint):
    model = adapted(checkpoint, experts=3, top_k=2, bottleneck=4)
    layer = next(m for name, m in model.named_modules() if isinstance(m, AdaptedMLP) and "vision" in name)
    down, up, router = (
        parts["default"] for parts in (layer.nullspace_down, layer.nullspace_up, layer.nullspace_router)
    )
    hidden = torch.randn(5, 7, 32)
    scores = (hidden.mean(1) if "siglip" in checkpoint else hidden[:, 0]) @ router.clean
    weights = scores.masked_fill(scores == scores.amin(1, keepdim=True), -torch.inf).softmax(1)
    expected = layer.base_layer(hidden)
    for e, rows in enumerate(torch.arange(12).split(4)):
        expert = (hidden @ down.weight[rows].T + down.bias[rows]).relu() @ up.weight[:, rows].T + up.expert_bias[:, e]
        expected = expected + 0.1 * weights[:, e, None, None] * expert
    assert_close(layer((hidden, hidden)), expected)


def test_gates_are_noisy_in_training_only(checkpoint):
    model = adapted(checkpoint, experts=3, top_k=2, dropout=0)
    for name, (hidden, output) in gates(model).items():
        assert_close(output.sum(1), torch.ones(len(output)))
        assert ((output > 0).sum(1) == 2).all()
        if "text_model" in name and "siglip" in checkpoint:
            assert_close(model.get_submodule(name)(hidden[:, -1:]), output)
    assert torch.equal(logits(model), logits(model)) and not torch.equal(logits(model.train()), logits(model))


def test_clips_prompts_share_their_gates(clip, tasks):
    classifier, seen = start(clip, "moe4adapters", bf16=False), []
    classifier.learn(tasks[0])
    router = classifier.backbone.base.text_model.encoder.layers[1].mlp.nullspace_router["default"]
    router.register_forward_hook(lambda router, inputs, output: seen.append(output))
    classifier.backbone.text.embed_names(["cat", "steam engine"])
    assert_close(seen[0][0], seen[0][1])
    assert seen[0][0, 0] != 0.5


def test_peft_saves_and_loads_experts(checkpoint, tmp_path):
    model = adapted(checkpoint, experts=2)
    model.save_pretrained(tmp_path)
    assert_close(logits(PeftModel.from_pretrained(AutoModel.from_pretrained(checkpoint), tmp_path)), logits(model))


def test_dmnsp_projects_every_vision_expert_and_nothing_else(clip):
    model = adapted(clip, experts=3, top_k=1, bottleneck=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    handle, outputs = protect(model, optimizer, "dmnsp", scope="single", p=0.1), []
    up = model.get_submodule("vision_model.encoder.layers.1.mlp.nullspace_up.default")
    with up.register_forward_hook(lambda layer, inputs, output: outputs.append(output.detach().flatten(0, 1))):
        handle.end_task([0], lambda batch: logits(model).sum())
    (basis,), expected = (
        handle.method.principal_directions("vision_model.encoder.layers.1.mlp"),
        outputs[0].svd().V[:, :3],
    )
    assert_close(basis @ basis.T, expected @ expected.T, atol=1e-4, rtol=0)

    logits(model).square().sum().backward()  # two images leave at least one expert out
    raw = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    optimizer.step()
    for name, grad in raw.items():
        projected = "vision_model" in name and name.endswith(".weight")
        assert torch.equal(model.get_parameter(name).grad, grad) != projected, name
    assert (basis.T @ up.weight.grad).norm() < 1e-4 * up.weight.grad.norm()


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [({"method": "moe4adapters"}, {}, 1), ({"method": "dmnsp"}, {"adapter_experts": 1, "adapter_top_k": 1}, 2)],
)
def test_the_pair_reduces_to_its_parts(first, second, count, clip, tasks):
    classifiers = start(clip, **first), start(clip, "moe4adapters+dmnsp", **second)
    for classifier in classifiers:
        for task in tasks[:count]:
            classifier.learn(task)
    assert_identical(*(classifier.state.weights for classifier in classifiers))


def test_other_projection_methods_refuse_experts(clip):
    with pytest.raises(UsageError, match="only DMNSP"):
        start(clip, "gpm", adapter_experts=2)
