description: The package's default method on CIFAR-100 in 10 tasks
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: soft_nullspace
method_args: {softness: 100}
adapter_towers: [vision]
adapter_bias: false
min_crop_area: 1
num_train_epochs: 2
warmup_steps: null  # a fifth of the steps, and at most 30
