"""Any image checkpoint, with any adapter and head, learns, is saved, and exports to the same scores."""

import pytest
import torch
import transformers
from peft import IA3Config, LoHaConfig, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModel, pipeline

from hf_nullspace import ContinualClassifier, NullSpaceAdapterConfig, UsageError
from hf_nullspace.backbones.images import Images
from hf_nullspace.data.preprocessing import Preprocessing
from tests.support import CHECKPOINTING, assert_identical, colours, scores, start, state_of

SQUARE = {"height": 32, "width": 32}
VIT = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "patch_size": 8}
HARD = {"loss": "all_classes"}  # prototypes tell these colours apart at once, and leave nothing to learn
OTHERS = {
    "ResNet": ({"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}, "ConvNext", {"shortest_edge": 32}),
    "ConvNext": ({"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]}, "ConvNext", {"shortest_edge": 32}),
    "Swin": (
        {"image_size": 32, "embed_dim": 16, "depths": [1, 1], "num_heads": [2, 2], "window_size": 4},
        "ViT",
        SQUARE,
    ),
    "DeiT": (VIT | {"image_size": 32}, "ViT", SQUARE),
    "CLIPVision": (VIT | {"image_size": 32}, "ViT", SQUARE),
}


def save_other(name, folder):
    values, processor, size = OTHERS[name]
    config = getattr(transformers, f"{name}Config")(**values)
    torch.manual_seed(0)
    getattr(transformers, name + ("Model" if name == "CLIPVision" else "ForImageClassification"))(
        config
    ).save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessorPil")(size=size).save_pretrained(folder)
    return str(folder)


def check_round_trip(classifier, tasks, folder):
    untrained, images = classifier.state.weights, tasks[0]["test"]["image"][:3]
    for task in tasks[:2]:
        classifier.learn(task)
    assert any(not torch.equal(tensor, untrained[key]) for key, tensor in classifier.state.weights.items())
    assert classifier.evaluate(tasks[1]["test"])["accuracy"] == 100
    classifier.save_pretrained(folder / "model")
    loaded = ContinualClassifier.from_pretrained(folder / "model", disable_tqdm=True)
    assert_identical(scores(loaded, images), scores(classifier, images))
    loaded.export(folder / "export")
    exported = pipeline("image-classification", str(folder / "export"), trust_remote_code=True)
    pixel_values = exported.image_processor(images, return_tensors="pt")["pixel_values"]
    assert_close(
        pixel_values, classifier.backbone.read(images).batch(torch.arange(3))["pixel_values"], atol=0.04, rtol=0
    )
    expected = classifier.state.open_head().scores(classifier.backbone.features(pixel_values))
    assert_close(exported.model(pixel_values).logits, expected, atol=0.02, rtol=1e-3)
    loaded.learn(tasks[2]), classifier.learn(tasks[2])
    assert_identical(state_of(loaded), state_of(classifier))


@pytest.mark.parametrize("name", OTHERS)
def test_other_architectures(name, tasks, tmp_path):
    check_round_trip(start(save_other(name, tmp_path / "base"), "nullspace_lora", HARD, bf16=False), tasks, tmp_path)


@pytest.mark.parametrize(("architecture", "size"), [("test_vit", 64), ("test_resnet", None)])
def test_timm(architecture, size, tasks, tmp_path):
    timm = pytest.importorskip("timm")
    timm.models.save_for_hf(timm.create_model(architecture), tmp_path / "base", safe_serialization=True)
    check_round_trip(
        start(str(tmp_path / "base"), "nullspace_lora", HARD, bf16=False, image_size=size), tasks, tmp_path
    )


@pytest.mark.parametrize(
    ("family", "method", "settings"),
    [
        ("siglip", "nullspace_lora", {"image_size": 48}),
        ("vit", "nullspace_lora", {"image_size": 16, "adapter": "bottleneck"}),
        ("dinov2", "dmnsp", {"head": "gaussian"}),
        ("clip", "gpcns", {"adapter": "lora", "head": "gaussian"}),
        ("clip", "nullspace_lora", {"peft_config": LoraConfig(r=3, lora_alpha=9, target_modules=["q_proj", "fc2"])}),
        ("siglip", "gpm", {"peft_config": LoraConfig(target_modules="all-linear"), "head": "gaussian"}),
        ("clip", "finetune", {"peft_config": LoraConfig(use_dora=True), "head": "gaussian"}),
        ("clip", "finetune", {"peft_config": LoHaConfig(target_modules=["fc1"]), "head": "gaussian"}),
        (
            "clip",
            "finetune",
            {"peft_config": IA3Config(target_modules=["fc2"], feedforward_modules=["fc2"]), "head": "gaussian"},
        ),
    ],
)
def test_other_sizes_adapters_and_heads(family, method, settings, checkpoints, tasks, tmp_path):
    check_round_trip(start(checkpoints[family], method, HARD, bf16=False, **settings), tasks, tmp_path)


def test_the_defaults_adapter_is_a_stock_lora_of_bounded_rank(checkpoint, tasks, tmp_path):
    classifier = start(checkpoint, "nullspace_lora", HARD, bf16=False, adapter_max_rank=10)
    for task in tasks:
        classifier.learn(task)
    classifier.save_pretrained(tmp_path)
    stock, pixel_values = (
        PeftModel.from_pretrained(AutoModel.from_pretrained(checkpoint), tmp_path),
        torch.randn(2, 3, 32, 32),
    )
    assert stock.peft_config["default"].r == 10
    assert_close(
        stock.get_image_features(pixel_values).pooler_output, classifier.backbone(pixel_values), atol=1e-4, rtol=0
    )
    with stock.disable_adapter():
        assert (stock.get_image_features(pixel_values).pooler_output - classifier.backbone(pixel_values)).norm() > 0.01


@pytest.mark.parametrize("settings", [{}, CHECKPOINTING])
def test_the_layers_below_the_adapters_run_once_for_each_image(settings, checkpoint, tasks, monkeypatch):
    def learn():
        late = {
            "adapter_towers": ["vision"],
            "adapter_layers": [2],
            "min_crop_area": 1,
            "optim": "sgd",
            "learning_rate": 0.1,
            "bf16": False,
        }
        classifier, seen = start(checkpoint, "dmnsp", **late | settings), []
        first = classifier.backbone.vision_tower.encoder.layers[0]
        first.register_forward_hook(lambda layer, inputs, output: seen.append(len(output)))
        classifier.learn(tasks[0])
        return sum(seen), classifier.state.weights

    passes, weights = learn()
    monkeypatch.setattr(Images, "_prefix", lambda *args: {})
    plain_passes, plain_weights = learn()
    assert (passes, plain_passes) == (16, 4 * 16)  # two epochs, the rule's measurement, and the report
    assert_close(weights, plain_weights)


def test_a_frozen_backbone_takes_the_gaussian_head(checkpoints):
    classifier = ContinualClassifier.from_base(checkpoints["dinov2"], "zero_shot", head="gaussian")
    assert classifier.learn(colours()).steps == 0 and classifier.evaluate(colours())["accuracy"] == 100


@pytest.mark.parametrize("tower", ["CLIPVision", "SiglipVision"])
def test_the_bottleneck_adapter_finds_a_tower_on_its_own(tower):
    model = AutoModel.from_config(getattr(transformers, f"{tower}Config")(**VIT))
    adapted = get_peft_model(model, NullSpaceAdapterConfig(bottleneck=4))
    assert adapted.get_nb_trainable_parameters()[0] == 2 * (2 * 4 * 32 + 4 + 32)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "soft_nullspace"}, "Use the adapter lora"),
        ({"method": "dmnsp"}, "Set head to gaussian"),
        ({"method": "rapf", "head": "gaussian"}, "Unknown head"),
        ({"method": "zero_shot", "adapter": "lora"}, "trains no adapter"),
        ({"peft_config": LoraConfig(target_modules=["nothing"])}, "does not fit the model"),
        ({"peft_config": LoraConfig(init_lora_weights="pissa")}, "changes the base model"),
        ({"peft_config": PromptTuningConfig(task_type="CAUSAL_LM")}, "for language models"),
    ],
)
def test_parts_that_do_not_fit_are_refused(settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        ContinualClassifier.from_base(save_other("ResNet", tmp_path), **settings)


def test_a_model_of_text_and_a_processor_that_does_more_are_refused(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="embeds no images"):
        ContinualClassifier.from_base(tmp_path)
    with pytest.raises(UsageError, match="does more than"):
        Preprocessing.from_processor(transformers.MobileViTImageProcessorPil(size={"shortest_edge": 288}))


def test_siglip_reads_names_in_lower_case(checkpoints):
    ids = ContinualClassifier.from_base(checkpoints["siglip"]).backbone.text.tokenize(["An Apple", "an apple"])
    assert torch.equal(*ids)
