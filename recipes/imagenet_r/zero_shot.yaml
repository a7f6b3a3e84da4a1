description: The untrained model on ImageNet-R in 10 tasks
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: zero_shot
