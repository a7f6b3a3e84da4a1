description: Adapters with no protection, on Stanford Cars in 7 tasks
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: finetune
