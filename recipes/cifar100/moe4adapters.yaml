description: MoE4Adapters on CIFAR-100 in 10 tasks
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: moe4adapters
# With 50 tasks, the published batch is 64.
