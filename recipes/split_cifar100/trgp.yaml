description: TRGP on 10-Split CIFAR-100
extends: _thresholds.yaml
method: trgp
method_args: {samples: 125, probe_samples: 125}
learning_rate: 0.01
