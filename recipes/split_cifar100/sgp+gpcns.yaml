description: SGP + GPCNS on 10-Split CIFAR-100
extends: _thresholds.yaml
method: sgp+gpcns
method_args: {samples: 14, feature_samples: 125, alpha: 1.5}
learning_rate: 0.05
min_learning_rate: 5.0e-5
