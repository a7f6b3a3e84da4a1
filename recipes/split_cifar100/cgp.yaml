description: CGP on 10-Split CIFAR-100
extends: _thresholds.yaml
method: cgp
method_args: {samples: 125, tau: 0.5}
learning_rate: 0.04
