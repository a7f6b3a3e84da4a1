description: PROOF, which stores exemplars, on Stanford Cars in 7 tasks
extends: [../_frozen_clip.yaml, _benchmark.yaml]
method: proof
method_args: {per_class: 20}
