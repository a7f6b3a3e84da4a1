description: The upper bound on 30 look-alike CIFAR-100 classes, sized for a CPU
extends: _benchmark.yaml
method: multitask
