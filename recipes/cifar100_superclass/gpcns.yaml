description: GPCNS on CIFAR-100 Superclass
extends: _thresholds.yaml
method: gpcns
method_args: {samples: 7, alpha: 4.5}
learning_rate: 0.01
