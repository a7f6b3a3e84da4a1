description: GPM on CLIP adapters, on TinyImageNet in 5 steps after a base of 100 classes
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: gpm
method_args: {share: 0.01, samples: 128, project: both}
