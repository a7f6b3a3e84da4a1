# 20-Split MiniImageNet (Vinyals et al., 2016): twenty tasks of five classes. The task is known at test time.
# The Hub's copy has other test images than the authors' files, so figures compare in kind, not digit for digit.
extends: ../_conv_protocol.yaml
model_name_or_path: resnet18
dataset_name: timm/mini-imagenet
image_column: image
label_column: label
train_split: train
test_split: validation
expected_classes: 100
expected_train_images: 50000
num_tasks: 20
class_order: 37
num_train_epochs: 200
validation_share: 0.02
patience: 5
lr_factor: 3
min_learning_rate: 1.0e-3
