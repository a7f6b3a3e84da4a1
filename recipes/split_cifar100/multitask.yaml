description: All tasks at once, the upper bound, on 10-Split CIFAR-100
extends: _benchmark.yaml
method: multitask
learning_rate: 0.05
min_learning_rate: 5.0e-5
