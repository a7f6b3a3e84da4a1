# 10-Split CIFAR-100: ten tasks of ten classes, in the order of their labels. The task is known at test time.
extends: [../_cifar100_data.yaml, ../_conv_protocol.yaml]
model_name_or_path: alexnet
num_tasks: 10
num_train_epochs: 200
validation_share: 0.05
patience: 6
lr_factor: 2
min_learning_rate: 1.0e-5
