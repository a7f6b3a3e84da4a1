description: CLAP4CLIP, which stores exemplars, on Stanford Cars in 7 tasks
extends: [../_frozen_clip.yaml, _benchmark.yaml]
method: clap4clip
method_args: {per_class: 20}
