description: Adapters trained on all of CIFAR-100 at once, the upper bound
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: multitask
