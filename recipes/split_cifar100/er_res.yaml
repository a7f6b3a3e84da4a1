description: Replay from a reservoir on 10-Split CIFAR-100
extends: _benchmark.yaml
method: er_res
method_args: {capacity: 2000}
learning_rate: 0.05
min_learning_rate: 5.0e-5
