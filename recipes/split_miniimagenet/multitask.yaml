description: All tasks at once, the upper bound, on 20-Split MiniImageNet
extends: _benchmark.yaml
method: multitask
learning_rate: 0.1
