description: GPM on CIFAR-100 Superclass
extends: _thresholds.yaml
method: gpm
method_args: {samples: 125}
learning_rate: 0.01
