description: CGP on 20-Split MiniImageNet
extends: _thresholds.yaml
method: cgp
# No source gives this method's settings on this benchmark. They follow its other recipes.
method_args: {samples: 125, tau: 0.7}
learning_rate: 0.1
