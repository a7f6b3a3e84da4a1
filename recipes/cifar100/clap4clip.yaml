description: CLAP4CLIP, which stores exemplars, on CIFAR-100 in 10 tasks
extends: [../_frozen_clip.yaml, _benchmark.yaml]
method: clap4clip
method_args: {capacity: 2000}
