description: Adapters trained on all classes at once, the upper bound, on Stanford Cars in 7 tasks
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: multitask
