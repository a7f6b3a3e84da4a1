import pytest
import torch
from peft import PeftModel, get_peft_model
from torch.testing import assert_close
from transformers import AutoModel, CLIPConfig, CLIPModel

from hf_nullspace import NullSpaceAdapterConfig, UsageError


def logits(model):
    generator = torch.Generator().manual_seed(0)
    input_ids = torch.randint(4, 50, (3, 40), generator=generator).index_fill(1, torch.tensor([39]), 3)
    return model(input_ids=input_ids, pixel_values=torch.randn(2, 3, 32, 32, generator=generator)).logits_per_image


def adapted(checkpoint, **options):
    """A model whose adapters do something."""
    model = get_peft_model(AutoModel.from_pretrained(checkpoint), NullSpaceAdapterConfig(**options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.3)
    return model


def test_an_untrained_adapter_changes_nothing(checkpoint):
    base = AutoModel.from_pretrained(checkpoint)
    with torch.no_grad():
        expected = logits(base)
        assert_close(logits(get_peft_model(base, NullSpaceAdapterConfig())), expected)


def test_the_adapter_reads_the_residual_stream(checkpoint):
    layer = adapted(checkpoint, bottleneck=4).vision_model.encoder.layers[1]
    down, up = layer.mlp.nullspace_down["default"], layer.mlp.nullspace_up["default"]
    x = torch.randn(2, 5, 32)

    h = x + layer.self_attn(layer.layer_norm1(x))[0]
    bottleneck = 0.1 * ((h @ down.weight.T + down.bias).clamp(min=0) @ up.weight.T + up.bias)
    assert_close(layer(x, None), h + layer.mlp.base_layer(layer.layer_norm2.base_layer(h)) + bottleneck)


def test_vit_b16_has_the_published_number_of_parameters():
    with torch.device("meta"):
        model = get_peft_model(CLIPModel(CLIPConfig(vision_config={"patch_size": 16})), NullSpaceAdapterConfig())
    assert model.get_nb_trainable_parameters()[0] == 1_982_976


def test_towers_layers_and_bottleneck_are_chosen(checkpoint):
    model = adapted(checkpoint, towers="vision", layers=[2], bottleneck=5)
    prefix = "base_model.model.vision_model.encoder.layers.2.mlp.nullspace_"
    assert {name.removeprefix(prefix): p.shape for name, p in model.named_parameters() if p.requires_grad} == {
        "down.default.weight": (5, 32),
        "down.default.bias": (5,),
        "up.default.weight": (32, 5),
        "up.default.bias": (32,),
    }


@pytest.mark.parametrize("low_cpu_mem_usage", [False, True])
def test_peft_saves_and_loads_it(checkpoint, low_cpu_mem_usage, tmp_path):
    model = adapted(checkpoint, layers=[0, 1], scale=0.5)
    model.save_pretrained(tmp_path)
    base = AutoModel.from_pretrained(checkpoint)
    assert_close(logits(PeftModel.from_pretrained(base, tmp_path, low_cpu_mem_usage=low_cpu_mem_usage)), logits(model))


@torch.no_grad()
def test_disabling_switching_and_unloading(checkpoint):
    plain, model = logits(AutoModel.from_pretrained(checkpoint)), adapted(checkpoint)
    changed = logits(model)
    assert not torch.allclose(changed, plain, atol=0.01)
    with model.disable_adapter():
        assert_close(logits(model), plain)

    model.add_adapter("fresh", NullSpaceAdapterConfig(towers=["vision"]))
    model.set_adapter("fresh")
    assert_close(logits(model), plain)
    model.set_adapter("default")
    assert_close(logits(model), changed)

    with pytest.raises(NotImplementedError, match="cannot be merged"):
        model.merge_and_unload()
    assert_close(logits(model.unload()), plain)


def test_float32_adapters_work_on_a_bf16_base(clip):
    model = get_peft_model(AutoModel.from_pretrained(clip, dtype=torch.bfloat16), NullSpaceAdapterConfig())
    logits(model).sum().backward()
    up = model.vision_model.encoder.layers[0].mlp.nullspace_up["default"].weight
    assert up.dtype == torch.float32 and up.grad.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"towers": ["visual"]}, "'visual'. Known: text, vision"),
        ({"layers": [2]}, "text tower's 0 to 1"),
        ({"bottleneck": 0}, "bottleneck=0"),
    ],
)
def test_mistakes_are_named(options, message, clip):
    with pytest.raises(UsageError, match=message):
        adapted(clip, **options)
