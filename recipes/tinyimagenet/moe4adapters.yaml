description: MoE4Adapters on TinyImageNet in 5 steps after a base of 100 classes
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: moe4adapters
per_device_train_batch_size: 64
