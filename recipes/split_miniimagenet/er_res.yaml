description: Replay from a reservoir on 20-Split MiniImageNet
extends: _benchmark.yaml
method: er_res
method_args: {capacity: 500}
learning_rate: 0.1
