description: All of 30 look-alike CIFAR-100 classes at once, sized for a CPU
extends: _benchmark.yaml
method: multitask
