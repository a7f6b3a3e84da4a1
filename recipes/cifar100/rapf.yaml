description: RAPF on CIFAR-100 in 10 tasks
extends: [../_frozen_clip.yaml, _benchmark.yaml]
method: rapf
method_args: {replay_samples: 20, alpha: 0.55, fusion_bias: 0.6, shrinkage: false}
per_device_train_batch_size: 100
