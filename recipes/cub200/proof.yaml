description: PROOF, which stores exemplars, on CUB-200 in 10 tasks
extends: [../_frozen_clip.yaml, _benchmark.yaml]
method: proof
method_args: {per_class: 20, templates: ["a photo of a {}, a type of bird."]}
