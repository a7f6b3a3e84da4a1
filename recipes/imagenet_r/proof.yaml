description: PROOF, which stores exemplars, on ImageNet-R in 10 tasks
extends: [../_frozen_clip.yaml, _benchmark.yaml, _templates.yaml]
method: proof
method_args: {capacity: 4000}
per_device_train_batch_size: 48
