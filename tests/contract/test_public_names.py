"""Each lower-level name works in a new interpreter that imports nothing else from the package."""

import pytest

from tests.support import python, start

PROGRAMS = {
    "NullSpaceAdapterConfig": """
from hf_nullspace import NullSpaceAdapterConfig
from peft import PeftModel, get_peft_model
from transformers import AutoModel
fresh = get_peft_model(AutoModel.from_pretrained(BASE), NullSpaceAdapterConfig())
assert {name.split(".")[2] for name, p in fresh.named_parameters() if p.requires_grad} == {"vision_model", "text_model"}
loaded = PeftModel.from_pretrained(AutoModel.from_pretrained(BASE), MODEL)
assert all(p.any() for name, p in loaded.named_parameters() if "nullspace_up" in name and "weight" in name)
""",
    "NullSpaceTrainer": """
import torch
from hf_nullspace import NullSpaceTrainer
from transformers import TrainingArguments, ViTConfig, ViTForImageClassification
config = ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, image_size=16)
data = [{"pixel_values": torch.randn(3, 16, 16), "labels": i % 2} for i in range(4)]
trainer = NullSpaceTrainer(ViTForImageClassification(config), TrainingArguments("out"), train_dataset=data)
assert trainer.train().global_step == 3 and len(trainer.method.operators()) == 8
""",
    "protect": """
import torch
from hf_nullspace import protect
model, old = torch.nn.Linear(8, 2), torch.randn(1, 8)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
protect(model, optimizer).end_task([old], lambda x: model(x).square().mean())
new = torch.randn(5, 8)
before = model(old), model(new)
model(new).square().mean().backward()
optimizer.step()
assert torch.allclose(model(old), before[0], atol=1e-5) and not torch.allclose(model(new), before[1], atol=1e-2)
""",
    "split_tasks": """
from datasets import Dataset, DatasetDict
from hf_nullspace import split_tasks
tasks = split_tasks(DatasetDict({"train": Dataset.from_dict({"label": [3, 0, 1, 2]})}), num_tasks=2)
assert [task["train"]["label"][:] for task in tasks] == [[0, 1], [3, 2]]
""",
    "metrics": """
import sys
from hf_nullspace.metrics import backward_transfer
assert backward_transfer([[80], [70, 90]]) == -10 and "torch" not in sys.modules
""",
    "METRIC_PATH": """
import evaluate, hf_nullspace
assert evaluate.load(hf_nullspace.METRIC_PATH).compute(accuracy_matrix=[[80], [70, 90]])["last"] == 80
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_works_on_its_own(name, clip, tasks, tmp_path):
    classifier = start(clip)
    classifier.learn(tasks[0])
    classifier.save_pretrained(tmp_path / "model")
    program = f"BASE, MODEL = {clip!r}, 'model'\n{PROGRAMS[name]}\nprint('done')"
    assert python("-c", program, cwd=tmp_path).stdout.endswith("done\n")
