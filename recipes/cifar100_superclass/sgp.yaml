description: SGP on CIFAR-100 Superclass
extends: _thresholds.yaml
method: sgp
method_args: {samples: 125, alpha: 3}
learning_rate: 0.01
