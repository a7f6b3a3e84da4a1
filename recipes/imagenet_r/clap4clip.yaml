description: CLAP4CLIP, which stores exemplars, on ImageNet-R in 10 tasks
extends: [../_frozen_clip.yaml, _benchmark.yaml, _templates.yaml]
method: clap4clip
method_args: {per_class: 20}
