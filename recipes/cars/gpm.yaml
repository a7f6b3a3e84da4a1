description: GPM on CLIP adapters, on Stanford Cars in 7 tasks
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: gpm
method_args: {share: 0.01, samples: 128, project: both}
