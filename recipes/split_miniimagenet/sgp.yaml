description: SGP on 20-Split MiniImageNet
extends: _thresholds.yaml
method: sgp
# No source gives this method's settings on this benchmark. They follow its other recipes.
method_args: {samples: 100, alpha: 1}
learning_rate: 0.1
