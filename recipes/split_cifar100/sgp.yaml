description: SGP on 10-Split CIFAR-100
extends: _thresholds.yaml
method: sgp
method_args: {samples: 125, alpha: 10}
learning_rate: 0.05
min_learning_rate: 5.0e-5
