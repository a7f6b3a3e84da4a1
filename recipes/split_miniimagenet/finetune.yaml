description: No protection, the floor, on 20-Split MiniImageNet
extends: _benchmark.yaml
method: finetune
learning_rate: 0.1
