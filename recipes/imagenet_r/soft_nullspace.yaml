description: The soft projector on bottleneck adapters, on ImageNet-R in 10 tasks
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: soft_nullspace
method_args: {softness: 100}
warmup_steps: null  # a fifth of the steps, and at most 30
