description: DMNSP on CIFAR-100 in 10 tasks, as published
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: dmnsp
method_args: {p: 0.01, q: 0.01, zeta: 30, scope: dynamic, project: gradient}
