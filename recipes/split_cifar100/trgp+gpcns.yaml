description: TRGP + GPCNS on 10-Split CIFAR-100
extends: _thresholds.yaml
method: trgp+gpcns
method_args: {samples: 14, feature_samples: 125, probe_samples: 125, alpha: 4.5}
learning_rate: 0.01
