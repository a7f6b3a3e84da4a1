description: No protection, the floor, on CIFAR-100 Superclass
extends: _benchmark.yaml
method: finetune
learning_rate: 0.01
