description: All tasks at once, the upper bound, on CIFAR-100 Superclass
extends: _benchmark.yaml
method: multitask
# No source gives this method's settings on this benchmark. They follow its other recipes.
learning_rate: 0.01
