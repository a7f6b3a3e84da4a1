description: The untrained model on TinyImageNet in 5 steps after a base of 100 classes
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: zero_shot
