# 20-Split CIFAR-100 Superclass: one task for each coarse label. The task is known at test time.
# The published column was made on scrambled pixels. To compare with it, pass `--scramble_pixels true`.
extends: [../_cifar100_data.yaml, ../_conv_protocol.yaml]
model_name_or_path: lenet
scramble_pixels: false
num_tasks: 20
class_order: [
  4, 30, 55, 72, 95,  1, 32, 67, 73, 91,  54, 62, 70, 82, 92,  9, 10, 16, 28, 61,
  0, 51, 53, 57, 83,  22, 39, 40, 86, 87,  5, 20, 25, 84, 94,  6, 7, 14, 18, 24,
  3, 42, 43, 88, 97,  12, 17, 37, 68, 76,  23, 33, 49, 60, 71,  15, 19, 21, 31, 38,
  34, 63, 64, 66, 75,  26, 45, 77, 79, 99,  2, 11, 35, 46, 98,  27, 29, 44, 78, 93,
  36, 50, 65, 74, 80,  47, 52, 56, 59, 96,  8, 13, 48, 58, 90,  41, 69, 81, 85, 89,
]
num_train_epochs: 50
validation_share: 0.05
patience: 6
lr_factor: 2
min_learning_rate: 1.0e-5
