description: MoE4Adapters with DMNSP on TinyImageNet in 5 steps after a base of 100 classes
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: moe4adapters+dmnsp
method_args: {p: 0.01, q: 0.01, zeta: 30, scope: dynamic, project: gradient}
per_device_train_batch_size: 64
