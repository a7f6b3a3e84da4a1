description: DMNSP on TinyImageNet in 5 steps after a base of 100 classes
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: dmnsp
method_args: {p: 0.01, q: 0.01, zeta: 30, scope: dynamic, project: gradient}
