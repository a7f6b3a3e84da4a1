"""A saved model's card."""

import json
from pathlib import Path
from string import Template

from huggingface_hub import ModelCardData

from hf_nullspace.catalog import method_info
from hf_nullspace.classifier.storage import Manifest
from hf_nullspace.files import shipped


def render_card(manifest: Manifest) -> str:
    base = manifest.base_model
    on_hub = base.revision is not None
    metadata = ModelCardData(
        library_name="peft",
        pipeline_tag="image-classification",
        tags=["hf-nullspace", "continual-learning", manifest.method],
        base_model=base.name_or_path if on_hub else None,
        base_model_relation="adapter" if on_hub else None,
    )
    # Names go into a code block as JSON, where no character of theirs is markup. A local path stays private.
    facts = {"base model": base.name_or_path if on_hub else Path(base.name_or_path).name, "prompt": manifest.prompt}
    facts_and_tasks = facts | {f"task {number}": names for number, names in enumerate(manifest.tasks, 1)}
    template = Template((shipped("model_cards") / "template.md").read_text(encoding="utf-8"))
    return template.substitute(
        metadata=metadata.to_yaml(),
        method=manifest.method,
        method_description=method_info(manifest.method).description,
        num_classes=len(manifest.classes),
        facts="\n".join(f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in facts_and_tasks.items()),
    )
