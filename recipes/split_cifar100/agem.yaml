description: A-GEM on 10-Split CIFAR-100
extends: _benchmark.yaml
method: agem
method_args: {per_task: 200}
learning_rate: 0.05
min_learning_rate: 5.0e-5
