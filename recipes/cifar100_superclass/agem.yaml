description: A-GEM on CIFAR-100 Superclass
extends: _benchmark.yaml
method: agem
# No source gives this method's settings on this benchmark. They follow its other recipes.
method_args: {per_task: 50}
learning_rate: 0.01
