description: CGP on CIFAR-100 Superclass
extends: _thresholds.yaml
method: cgp
method_args: {samples: 125, tau: 0.7}
learning_rate: 0.03
