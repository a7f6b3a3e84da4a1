description: GPM on CLIP adapters, on ImageNet-R in 10 tasks
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: gpm
method_args: {share: 0.01, samples: 128, project: both}
