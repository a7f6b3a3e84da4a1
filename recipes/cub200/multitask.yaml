description: Adapters trained on all classes at once, the upper bound, on CUB-200 in 10 tasks
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: multitask
