description: Adapters with no protection, on ImageNet-R in 10 tasks
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: finetune
