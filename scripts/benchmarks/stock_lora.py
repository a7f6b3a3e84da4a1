"""A LoRA fine-tune from the stock libraries alone: `python stock_lora.py CHECKPOINT FOLDER EPOCHS`.

FOLDER has class folders under `train` and `test`. The last line says when the model was saved, and its accuracy.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification, Trainer, TrainingArguments


def main(checkpoint: str, root: Path, epochs: float) -> None:
    train, test = (sorted(root.glob(f"{split}/*/*")) for split in ("train", "test"))
    classes = sorted({path.parent.name for path in train + test})
    processor = AutoImageProcessor.from_pretrained(checkpoint)

    def collate(paths: list[Path]) -> dict[str, Any]:
        labels = torch.tensor([classes.index(path.parent.name) for path in paths])
        return {**processor([Image.open(path).convert("RGB") for path in paths], return_tensors="pt"), "labels": labels}

    torch.manual_seed(0)
    base = AutoModelForImageClassification.from_pretrained(
        checkpoint, num_labels=len(classes), ignore_mismatched_sizes=True
    )
    targets = r".*\.(query|value|q_proj|v_proj)"
    model = get_peft_model(
        base, LoraConfig(r=16, lora_alpha=16, target_modules=targets, modules_to_save=["classifier"])
    )
    on_gpu = torch.cuda.is_available()
    args = TrainingArguments(
        str(root / "stock"),
        num_train_epochs=epochs,
        per_device_train_batch_size=16,
        learning_rate=1e-3,
        warmup_steps=0.1,
        bf16=on_gpu or any(torch.cpu.get_capabilities().get(unit) for unit in ("avx512_bf16", "amx_bf16")),
        use_cpu=not on_gpu,
        remove_unused_columns=False,
        label_names=["labels"],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(model, args, collate, train)
    trainer.train()
    trainer.save_model()
    saved_at, result = time.time(), trainer.predict(test)  # type: ignore[arg-type]
    right = torch.tensor(result.predictions).argmax(1) == torch.tensor(result.label_ids)
    print(json.dumps({"saved_at": saved_at, "accuracy": 100 * right.double().mean().item()}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
