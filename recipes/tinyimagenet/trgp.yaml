description: TRGP on CLIP adapters, on TinyImageNet in 5 steps after a base of 100 classes
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: trgp
method_args: {share: 0.01, samples: 128, min_overlap: 0, project: both}
