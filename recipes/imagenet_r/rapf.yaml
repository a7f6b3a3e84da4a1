description: RAPF on ImageNet-R in 10 tasks
extends: [../_frozen_clip.yaml, _benchmark.yaml]
method: rapf
method_args: {replay_samples: 10, alpha: 0.65, fusion_bias: 0.7, shrinkage: true}
per_device_train_batch_size: 64
