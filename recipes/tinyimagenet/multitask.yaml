description: Adapters trained on all classes at once, the upper bound, on TinyImageNet in 5 steps after a base of 100 classes
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: multitask
