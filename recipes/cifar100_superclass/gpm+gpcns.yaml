description: GPM + GPCNS on CIFAR-100 Superclass
extends: _thresholds.yaml
method: gpm+gpcns
method_args: {samples: 7, feature_samples: 125}
learning_rate: 0.01
