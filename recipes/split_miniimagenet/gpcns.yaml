description: GPCNS on 20-Split MiniImageNet
extends: _thresholds.yaml
method: gpcns
method_args: {samples: 18, alpha: 3}
learning_rate: 0.1
