description: TRGP on CLIP adapters, on Stanford Cars in 7 tasks
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: trgp
method_args: {share: 0.01, samples: 128, min_overlap: 0, project: both}
