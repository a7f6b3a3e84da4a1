description: OWM on 10-Split CIFAR-100
extends: _benchmark.yaml
method: owm
learning_rate: 0.01
