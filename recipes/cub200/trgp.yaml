description: TRGP on CLIP adapters, on CUB-200 in 10 tasks
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: trgp
method_args: {share: 0.01, samples: 128, min_overlap: 0, project: both}
