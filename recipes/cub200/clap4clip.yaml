description: CLAP4CLIP, which stores exemplars, on CUB-200 in 10 tasks
extends: [../_frozen_clip.yaml, _benchmark.yaml]
method: clap4clip
method_args: {per_class: 20}
