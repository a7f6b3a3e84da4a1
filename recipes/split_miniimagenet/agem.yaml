description: A-GEM on 20-Split MiniImageNet
extends: _benchmark.yaml
method: agem
method_args: {per_task: 25}
learning_rate: 0.1
