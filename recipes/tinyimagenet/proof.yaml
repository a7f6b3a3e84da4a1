description: PROOF, which stores exemplars, on TinyImageNet in 5 steps after a base of 100 classes
extends: [../_frozen_clip.yaml, _benchmark.yaml]
method: proof
method_args: {per_class: 20}
