description: DMNSP on ImageNet-R in 10 tasks
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: dmnsp
method_args: {p: 0.01, q: 0.01, zeta: 30, scope: dynamic, project: gradient}
