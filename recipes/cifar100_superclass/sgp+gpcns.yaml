description: SGP + GPCNS on CIFAR-100 Superclass
extends: _thresholds.yaml
method: sgp+gpcns
method_args: {samples: 7, feature_samples: 125, alpha: 4.5}
learning_rate: 0.01
