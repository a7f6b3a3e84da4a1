description: OWM on 20-Split MiniImageNet
extends: _benchmark.yaml
method: owm
# No source gives this method's settings on this benchmark. They follow its other recipes.
learning_rate: 0.01
