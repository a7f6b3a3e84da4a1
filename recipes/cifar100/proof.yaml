description: PROOF, which stores exemplars, on CIFAR-100 in 10 tasks
extends: [../_frozen_clip.yaml, _benchmark.yaml]
method: proof
method_args: {capacity: 2000}
num_train_epochs: 5
