description: GPM + GPCNS on 20-Split MiniImageNet
extends: _thresholds.yaml
method: gpm+gpcns
method_args: {samples: 18, feature_samples: 100}
learning_rate: 0.1
