description: TRGP on CIFAR-100 Superclass
extends: _thresholds.yaml
method: trgp
method_args: {samples: 125, probe_samples: 125}
learning_rate: 0.01
