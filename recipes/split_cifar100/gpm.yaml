description: GPM on 10-Split CIFAR-100
extends: _thresholds.yaml
method: gpm
method_args: {samples: 125}
learning_rate: 0.01
