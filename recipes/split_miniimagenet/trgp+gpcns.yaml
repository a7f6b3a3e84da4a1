description: TRGP + GPCNS on 20-Split MiniImageNet
extends: _thresholds.yaml
method: trgp+gpcns
method_args: {samples: 18, feature_samples: 100, probe_samples: 500, alpha: 1}
learning_rate: 0.1
