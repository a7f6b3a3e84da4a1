description: GPM on 20-Split MiniImageNet
extends: _thresholds.yaml
method: gpm
method_args: {samples: 100}
learning_rate: 0.1
