description: The soft projector on bottleneck adapters, on ten CIFAR-100 classes that look alike, where training pays
extends: cifar100/_benchmark.yaml
model_name_or_path: google/siglip-base-patch16-224
method: soft_nullspace
num_tasks: 2
class_order: [baby, girl, man, maple_tree, oak_tree, boy, woman, pine_tree, willow_tree, palm_tree]
max_train_per_class: 256
per_device_train_batch_size: 16
