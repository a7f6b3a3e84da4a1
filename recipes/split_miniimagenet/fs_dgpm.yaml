description: FS-DGPM on 20-Split MiniImageNet
extends: _thresholds.yaml
method: fs_dgpm
# No source gives this method's settings on this benchmark. They follow its other recipes.
method_args: {samples: 125, capacity: 1000, ascent_rate: 0.001}
learning_rate: 0.01
num_train_epochs: 50
