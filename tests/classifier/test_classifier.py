import logging
import math
from itertools import product

import pytest
import torch
from datasets import ClassLabel
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer, TrainerCallback

from hf_nullspace import ContinualClassifier, UsageError
from tests.support import (
    CHECKPOINTING,
    COLOURS,
    assert_identical,
    colours,
    features_of,
    photo_folder,
    scores,
    start,
    state_of,
)


def test_zero_shot_scores_are_the_checkpoints_own(checkpoint):
    classifier, data = start(checkpoint, "zero_shot", bf16=False), colours()["test"]
    classifier.learn(data)
    prompts = [f"a bad photo of a {name}." for name in COLOURS]
    inputs = AutoImageProcessor.from_pretrained(checkpoint)(data["image"][:], return_tensors="pt")
    tokens = AutoTokenizer.from_pretrained(checkpoint)(
        prompts, padding="max_length", max_length=40, return_tensors="pt"
    )
    expected = AutoModel.from_pretrained(checkpoint)(tokens["input_ids"], **inputs).logits_per_image.softmax(-1)
    torch.testing.assert_close(scores(classifier, data["image"]), expected, atol=1e-3, rtol=0)


def test_folders_add_classes_and_old_ids_stay(clip, tmp_path):
    classifier = start(clip, adapter_towers=["vision"])
    classifier.learn(photo_folder(tmp_path / "one", {"dog": "red", "café": "blue"}))
    old_rows = classifier.state.head["weight"].clone()
    report = classifier.learn(photo_folder(tmp_path / "two", {"ant": "green", " Dog": "red", "cafe\u0301": "blue"}))

    assert classifier.classes == ["café", "dog", "ant"]
    assert classifier.tasks == [["café", "dog"], ["dog", "ant", "café"]]
    assert (report.added, report.images_per_class, report.steps) == (["ant"], {"dog": 4, "ant": 4, "café": 4}, 4)
    assert torch.equal(classifier.state.head["weight"][:2], old_rows)


def test_predictions_have_the_documented_shape(clip, tmp_path):
    classifier = start(clip)
    classifier.learn(photo_folder(tmp_path, {"a": "red", "b": "blue", "c": "green"}))
    path = tmp_path / "a/0.jpg"
    (best_two,), (everything,) = classifier.predict([str(path)], top_k=2), classifier.predict(path)

    assert best_two == everything[:2] and len(everything) == 3
    assert [p["score"] for p in everything] == sorted((p["score"] for p in everything), reverse=True)
    assert sum(p["score"] for p in everything) == pytest.approx(1)
    assert classifier.predict([]) == []


def test_a_task_of_one_class_trains_against_all_classes(clip, tasks, caplog):
    classifier = start(clip, "finetune", num_train_epochs=10)
    classifier.learn(tasks[0])
    blue = tasks[1]["train"].filter(lambda label: label == 2, input_columns="label")
    with caplog.at_level(logging.WARNING):
        report = classifier.learn(blue)
    assert report.loss > 0 and "against all classes" in caplog.text
    assert {row[0]["label"] for row in classifier.predict(blue["image"])} == {"blue"}


def test_a_model_can_start_with_one_class(clip, tasks):
    classifier = start(clip)
    assert classifier.learn(tasks[0]["train"].select([0])).steps == 0
    classifier.learn(tasks[1])
    assert classifier.classes == ["red", "blue", "yellow"]


def test_each_task_has_the_papers_whole_schedule(clip, tasks):
    class Rates(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            self.rates = []

        def on_pre_optimizer_step(self, *args, optimizer, **kwargs):
            self.rates.append(optimizer.param_groups[0]["lr"])

    classifier, log = start(clip, warmup_steps=3), Rates()
    for task, epochs in zip(tasks, (4, 1, 1.5), strict=True):
        classifier.learn(task, callbacks=[log], num_train_epochs=epochs)
        steps = int(2 * epochs)
        factors = [(i + 1) / 3 if i < 3 else (1 + math.cos(math.pi * (i - 3) / (steps - 3))) / 2 for i in range(steps)]
        assert log.rates == pytest.approx([0.01 * factor for factor in factors])


@pytest.mark.parametrize("fault", [KeyboardInterrupt, UsageError])
def test_a_failed_task_leaves_the_classifier_as_it_was(fault, clip, tasks):
    class Fail(TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            if fault is KeyboardInterrupt:
                raise KeyboardInterrupt
            next(p for p in model.parameters() if p.requires_grad).data.fill_(math.nan)

    classifier, unbroken = start(clip), start(clip)
    classifier.learn(tasks[0]), unbroken.learn(tasks[0])
    with pytest.raises(fault):
        classifier.learn(tasks[1], callbacks=[Fail()])
    assert classifier.tasks == unbroken.tasks
    assert_identical(state_of(classifier), state_of(unbroken))

    classifier.learn(tasks[1]), unbroken.learn(tasks[1])
    assert_identical(state_of(classifier), state_of(unbroken))


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        *product(
            ["dmnsp", "gpcns", "soft_nullspace"],
            [
                {"torch_compile_backend": "aot_eager"},
                CHECKPOINTING,
                {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4},
            ],
        ),
        ("gpcns", {"dataloader_num_workers": 1}),  # each worker imports torch anew
    ],
    ids=str,
)
def test_speed_and_memory_settings_learn_the_same(method, settings, clip, tasks):
    exact = {"bf16": False, "adapter_dropout": 0, "min_crop_area": 1, "optim": "sgd", "learning_rate": 0.1}
    plain, other = start(clip, method, **exact), start(clip, method, **exact | settings)
    for task in tasks[:2]:
        plain.learn(task), other.learn(task)
    torch.testing.assert_close(other.backbone.weights(), plain.backbone.weights(), atol=1e-4, rtol=0)
    images = tasks[2]["test"]["image"][:2]
    torch.testing.assert_close(features_of(other, images), features_of(plain, images), atol=1e-3, rtol=0)


def test_classes_whose_prompts_tokenize_alike_are_told_apart(clip, tasks):
    names = ["x" * 50 + "a", "x" * 50 + "b", *list(COLOURS)[2:]]
    data, classifier = tasks[0]["train"].cast_column("label", ClassLabel(names=names)), start(clip)
    classifier.learn(data, num_train_epochs=10)
    assert scores(classifier, data["image"]).argmax(1).tolist() == data["label"][:]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learnig_rate": 1}, "Did you mean 'learning_rate'"),
        ({"prompt": "a photo"}, "has no {}"),
        ({"per_device_train_batch_size": 0}, "at least 1"),
        ({"push_to_hub": True}, "push_to_hub=True is not supported"),
        ({"fp16": True}, "fp16 needs a GPU"),
        ({"adapter_towers": ["text"]}, "vision adapters"),
        ({"method_args": {"scope": "all"}}, "scope='all'"),
    ],
)
def test_bad_settings_are_named(settings, message, clip):
    with pytest.raises(UsageError, match=message):
        ContinualClassifier.from_base(clip, "dmnsp", **settings)
