description: The soft projector on bottleneck adapters, on 30 look-alike CIFAR-100 classes, sized for a CPU
extends: _benchmark.yaml
method: soft_nullspace
