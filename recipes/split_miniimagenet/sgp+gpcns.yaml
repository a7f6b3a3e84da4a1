description: SGP + GPCNS on 20-Split MiniImageNet
extends: _thresholds.yaml
method: sgp+gpcns
method_args: {samples: 18, feature_samples: 100, alpha: 4.5}
learning_rate: 0.1
