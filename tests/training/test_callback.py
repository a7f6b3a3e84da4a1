import copy
import shutil
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from huggingface_hub import HfApi, constants
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from hf_nullspace import NullSpaceCallback, NullSpaceTrainer, UsageError, protect
from hf_nullspace.rules.lora_factors import start_lora
from hf_nullspace.subspace.projector import Thin
from hf_nullspace.training.carried import FILE
from tests.support import assert_identical
from tests.training.language import batch, llama, loss_on, task, tokenizer, with_lora

SETTINGS = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "learning_rate": 0.02, "max_steps": 2}


@pytest.fixture
def train(tmp_path):
    def train(model, number, callback=None, resume=None, **options):
        args = TrainingArguments(tmp_path / "run", **SETTINGS | options)
        trainer = Trainer(model, args, batch, task(number), processing_class=tokenizer())
        if callback is not False:
            trainer.add_callback(callback or NullSpaceCallback())
        trainer.train(resume)
        return trainer

    return train


def found(model, method="nullspace_lora", **options):
    return protect(model, torch.optim.SGD(model.parameters()), method, **options).state_dict()


@pytest.mark.parametrize("merge", [False, True])
def test_a_second_task_is_learned_and_the_first_is_kept(merge, train):
    first, rises = train(with_lora(llama()), 0, max_steps=30).model, []
    for callback in (False, None):
        model = with_lora(copy.deepcopy(first).merge_and_unload()) if merge else copy.deepcopy(first)
        train(model, 1, callback, max_steps=30)
        rises.append(loss_on(model, 0) - loss_on(first, 0))
        assert loss_on(model, 1) < 0.5 < loss_on(first, 1)
    assert abs(rises[1]) < 0.02 * rises[0]


def test_a_continued_b_moves_freely_only_where_a_reads_no_old_input():
    """A reads the protected direction, of which P leaves a tenth, and a free one. So M = diag(0.1, 1)."""
    A, memory = torch.tensor([[2.0, 0, 0], [0, 3, 4]]), {}
    P = Thin(torch.eye(3)[:, :1], torch.tensor([0.9]))
    for projector in start_lora(A, torch.ones(5, 2), P, 1.0, memory, "key"):
        assert_close(projector.operator.matrix_II.float(), torch.diag(torch.tensor([0.1, 1])))
    assert start_lora(A, torch.zeros(5, 2), P, 1.0, memory, "key") == []
    assert_close(A, torch.tensor([[0.2, 0, 0], [0, 3, 4]]))


def test_keep_protects_its_rows_however_they_are_given(train):
    texts = [" ".join(f"w{number}" for number in row["input_ids"]) for row in task(0)]
    table = Dataset.from_list([row | {"note": "unused"} for row in task(0)])
    pairs = [{"prompt": text[:2], "completion": text[2:]} for text in texts]
    before, changes = loss_on(llama(), 0), []
    for keep in (None, task(0), table, table.to_iterable_dataset(), texts, Dataset.from_dict({"text": texts}), pairs):
        model = train(with_lora(llama()), 1, NullSpaceCallback(keep=keep), max_steps=5).model
        changes.append(abs(loss_on(model, 0) - before))
    assert max(changes[1:]) < 0.05 * changes[0]


def test_generated_samples_keep_the_models_distribution(train):
    ids, drifts = torch.randint(40, (16, 8), generator=torch.Generator().manual_seed(0)), []
    for keep in (None, "generated"):
        model = train(with_lora(llama()), 0, NullSpaceCallback(keep=keep), max_steps=10).model
        drifts.append((model(ids).logits - llama()(ids).logits).norm())
    assert drifts[1] < 0.8 * drifts[0] and found(model)["num_tasks"] == 2


def test_the_callback_the_trainer_and_protect_take_the_same_steps(train, tmp_path):
    options = {"lr_scheduler_type": "constant", "max_grad_norm": 0}
    models = [with_lora(llama()) for _ in range(3)]
    train(models[0], 1, NullSpaceCallback(keep=task(0)), **options)
    args = TrainingArguments(tmp_path, **SETTINGS | options)
    NullSpaceTrainer(models[1], args, batch, task(1), method="nullspace_lora", keep=task(0)).train()
    optimizer = torch.optim.AdamW(models[2].parameters(), lr=0.02, weight_decay=0)
    handle = protect(models[2], optimizer, "nullspace_lora", keep=[batch(task(0))])
    for _ in range(2):
        models[2](**batch(task(1))).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    assert handle.method.num_tasks == 1
    for model in models[1:]:
        assert loss_on(model, 1) == pytest.approx(loss_on(models[0], 1), abs=1e-3)


def test_the_memory_is_found_however_the_model_is_saved_and_loaded(train, tmp_path):
    llama().save_pretrained(tmp_path / "base")

    def base():
        return AutoModelForCausalLM.from_pretrained(tmp_path / "base")

    trainer = train(with_lora(base(), task_type="CAUSAL_LM"), 0, callback := NullSpaceCallback(), save_strategy="epoch")
    trainer.save_model(tmp_path / "saved")
    adapter = (tmp_path / "saved").rename(tmp_path / "moved")
    PeftModel.from_pretrained(base(), adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    models = [
        trainer.model,
        PeftModel.from_pretrained(base(), adapter, is_trainable=True),
        PeftModel.from_pretrained(base(), tmp_path / "run/checkpoint-2", is_trainable=True),
        AutoPeftModelForCausalLM.from_pretrained(adapter, is_trainable=True),
        AutoModelForCausalLM.from_pretrained(adapter),
        with_lora(PeftModel.from_pretrained(base(), adapter).merge_and_unload()),
        with_lora(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")),
    ]
    for model in models:
        assert_identical(found(model), callback.method.state_dict())
    assert_identical(found(with_lora(base()), memory=adapter), load_file(adapter / FILE))
    assert found(with_lora(base())).keys() == found(models[1], memory=False).keys() == {"num_tasks"}


@pytest.mark.parametrize("way", ["adapter", "merged", "while saving"])
def test_the_memory_is_uploaded_with_the_model(way, train, tmp_path, monkeypatch):
    def commit(self, operations, **options):
        for operation in operations:
            shutil.copy(operation.path_or_fileobj, tmp_path / "hub" / operation.path_in_repo)

    (tmp_path / "hub").mkdir()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(HfApi, "create_repo", lambda *args, **options: SimpleNamespace(repo_id="me/model"))
    monkeypatch.setattr(HfApi, "create_commit", commit)
    model = train(with_lora(llama()), 0, callback := NullSpaceCallback()).model
    model = model if way == "adapter" else model.merge_and_unload()
    if way == "while saving":
        model.save_pretrained(tmp_path / "saved", push_to_hub=True, repo_id="me/model")
    else:
        model.push_to_hub("me/model")
    if way == "adapter":
        loaded = PeftModel.from_pretrained(llama(), tmp_path / "hub", is_trainable=True)
    else:
        loaded = with_lora(AutoModelForCausalLM.from_pretrained(tmp_path / "hub"))
    assert_identical(found(loaded), callback.method.state_dict())


def test_a_memory_that_cannot_be_used_is_refused(train, tmp_path):
    train(with_lora(llama()), 0).model.save_pretrained(folder := tmp_path / "adapter")
    with pytest.raises(UsageError, match="remembered by nullspace_lora"):
        found(PeftModel.from_pretrained(llama(), folder, is_trainable=True), "gpm")
    early = get_peft_model(llama(), LoraConfig.from_pretrained(folder))
    PeftModel.load_adapter.__wrapped__(early, folder, "default", is_trainable=True)
    with pytest.raises(UsageError, match="loaded before"):
        found(early)
    (folder / FILE).write_bytes(b"damaged")
    for _ in ("damaged", "missing"):
        with pytest.raises(UsageError, match=f"Cannot read {FILE}"):
            found(PeftModel.from_pretrained(llama(), folder, is_trainable=True))
        (folder / FILE).unlink(missing_ok=True)


@pytest.mark.parametrize("continued", [False, True])
def test_a_resumed_task_ends_as_an_unbroken_one(continued, train, tmp_path):
    start = train(with_lora(llama(), lora_dropout=0.1), 0).model
    start = start if continued else with_lora(start.merge_and_unload(), lora_dropout=0.1)
    models = [copy.deepcopy(start) for _ in range(3)]
    train(models[0], 1, NullSpaceCallback(keep=task(2)), max_steps=4)
    train(models[1], 1, NullSpaceCallback(keep=task(2)), max_steps=4, save_strategy="steps", save_steps=2)
    checkpoint = shutil.move(tmp_path / "run/checkpoint-2", tmp_path / "elsewhere")
    train(models[2], 1, NullSpaceCallback(keep=task(2)), str(checkpoint), max_steps=4)
    for model in models[1:]:
        assert_identical(model.state_dict() | found(model), models[0].state_dict() | found(models[0]))


def test_layers_and_norms_that_train_with_a_lora_are_protected_too(train):
    options = {"modules_to_save": ["lm_head", "input_layernorm"]}
    first = train(with_lora(llama(), **options), 0, max_steps=10).model
    model = train(with_lora(copy.deepcopy(first).merge_and_unload(), **options), 1, max_steps=10).model
    assert loss_on(model, 0) == pytest.approx(loss_on(first, 0), abs=0.01) and loss_on(model, 1) < loss_on(first, 1) / 2


@pytest.mark.parametrize(
    ("adapt", "message"),
    [
        (lambda model: model, "embed_tokens.weight"),
        (lambda model: with_lora(model, target_modules=["q_proj", "embed_tokens"]), "lora_embedding_A"),
        (lambda model: with_lora(model, modules_to_save=["embed_tokens"]), "embed_tokens.weight"),
        (lambda model: with_lora(model, use_dora=True), "DoRA"),
        (lambda model: get_peft_model(model, IA3Config()), "ia3_l"),
    ],
)
def test_what_cannot_be_protected_is_refused_before_training(adapt, message, train):
    with pytest.raises(UsageError, match=message):
        train(adapt(llama()), 0)


def test_a_lora_that_the_memory_does_not_fit_is_refused(train):
    narrow = train(with_lora(llama(), target_modules=["q_proj"]), 0).model
    wide = with_lora(narrow.merge_and_unload())
    with pytest.raises(UsageError, match="k_proj was not measured"):
        train(wide, 1)
    train(wide, 1, NullSpaceCallback(keep=task(0)))

    old = train(with_lora(llama()), 0, NullSpaceCallback("gpcns")).model
    train(old, 1, NullSpaceCallback("gpcns"))
    with pytest.raises(UsageError, match="has a fresh LoRA"):
        train(with_lora(old.merge_and_unload()), 2, NullSpaceCallback("gpcns"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "wikitext"}, "not its name"),
        ({"keep": {"train": task(0)}}, "splits"),
        ({"keep": []}, "empty"),
        ({"keep": [{"sentence": "w2"}]}, "needs text"),
        ({"keep": task(0), "method": "owm"}, "only by training"),
        ({"method": "adam_nscl", "first_rate": 0.1}, "takes NullSpaceTrainer"),
    ],
)
def test_mistakes_are_named(options, message, train):
    with pytest.raises(UsageError, match=message):
        train(with_lora(llama()), 0, NullSpaceCallback(**options))


def test_the_weak_directions_keep_their_rate():
    """These tokens give C = diag(1/2, 1/4, 1/4, 0), of mean 1/4. The last two are kept as 1/8 each, and n / a is 1."""
    layer = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    handle = protect(layer, optimizer, "nullspace_lora", input_softness=0.1)
    tokens = torch.eye(4)[[0, 0, 1, 2]]
    handle.end_task([tokens], lambda x: layer(x).sum())
    projector = handle.method.projectors(optimizer)[0]
    factors = torch.linalg.eigvalsh(projector.scale * projector.operator(torch.eye(4)))
    assert_close(factors, torch.tensor([1.5 / 3, 1.5 / 2, 1, 1]))


def test_a_new_trainer_takes_over_from_an_interrupted_one(train, tmp_path):
    class Interrupt(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise KeyboardInterrupt

    model, args = train(with_lora(llama()), 0).model, TrainingArguments(tmp_path, **SETTINGS)
    interrupted = Trainer(model, args, batch, task(1), callbacks=[NullSpaceCallback(), Interrupt()])
    with pytest.raises(KeyboardInterrupt):
        interrupted.train()
    assert found(train(model, 1).model)["num_tasks"] == 2


def test_a_subclass_with_a_loss_of_its_own_is_protected(tmp_path):
    class Regression(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return (model(inputs["input"]) - inputs["labels"]).square().mean()

    torch.manual_seed(0)
    model, args = (
        torch.nn.Sequential(torch.nn.Linear(8, 2)),
        TrainingArguments(tmp_path, bf16=True, label_names=["labels"], **SETTINGS),
    )
    rows, outputs = [{"input": x, "labels": torch.ones(2)} for x in torch.randn(2, 8)], []
    for row in rows:
        Regression(model, args, train_dataset=[row], callbacks=[NullSpaceCallback(input_softness=1e-5)]).train()
        outputs.append(torch.stack([model[0].weight.detach() @ each["input"] for each in rows]))
    old, new = (outputs[1] - outputs[0]).norm(dim=1)
    assert old < 1e-3 * new and load_file(tmp_path / FILE)["num_tasks"] == 2
