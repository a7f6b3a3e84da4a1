description: FS-DGPM on 10-Split CIFAR-100
extends: _thresholds.yaml
method: fs_dgpm
method_args: {samples: 125, capacity: 1000, ascent_rate: 0.001}
learning_rate: 0.01
num_train_epochs: 50
