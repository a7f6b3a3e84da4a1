description: FS-DGPM on CIFAR-100 Superclass
extends: _thresholds.yaml
method: fs_dgpm
method_args: {samples: 125, capacity: 1000, ascent_rate: 0.01}
learning_rate: 0.01
