description: The soft projector on bottleneck adapters, on Stanford Cars in 7 tasks
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: soft_nullspace
method_args: {softness: 100}
warmup_steps: null  # a fifth of the steps, and at most 30
