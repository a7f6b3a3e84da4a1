description: OWM on CIFAR-100 Superclass
extends: _benchmark.yaml
method: owm
# No source gives this method's settings on this benchmark. They follow its other recipes.
learning_rate: 0.01
