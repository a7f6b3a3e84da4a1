description: No protection, the floor, on 10-Split CIFAR-100
extends: _benchmark.yaml
method: finetune
learning_rate: 0.05
min_learning_rate: 5.0e-5
