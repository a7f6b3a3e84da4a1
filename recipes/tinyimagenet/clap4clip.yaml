description: CLAP4CLIP, which stores exemplars, on TinyImageNet in 5 steps after a base of 100 classes
extends: [../_frozen_clip.yaml, _benchmark.yaml]
method: clap4clip
method_args: {per_class: 20}
