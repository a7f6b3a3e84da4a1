description: GPCNS on CLIP adapters, on Stanford Cars in 7 tasks
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: gpcns
# No paper runs GPCNS on adapters. epsilon and alpha are those of its AlexNet on CIFAR-100.
method_args: {epsilon: 0.97, epsilon_step: 0, alpha: 5, samples: 128, project: update}
