description: Replay from a reservoir on CIFAR-100 Superclass
extends: _benchmark.yaml
method: er_res
# No source gives this method's settings on this benchmark. They follow its other recipes.
method_args: {capacity: 1000}
learning_rate: 0.01
