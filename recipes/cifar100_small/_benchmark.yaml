# A class-incremental protocol that two CPU cores can run: six groups of five CIFAR-100 classes that look alike,
# dealt out over three tasks, with adapters in SigLIP's last two layers. It is this package's own.
extends: ../_cifar100_data.yaml
model_name_or_path: google/siglip-base-patch16-224
adapter_layers: [10, 11]
min_crop_area: 1
per_device_train_batch_size: 16
num_tasks: 3
class_order: [
  baby, maple_tree, beaver, hamster, fox, aquarium_fish, boy, oak_tree, dolphin, mouse,
  porcupine, flatfish, girl, palm_tree, otter, rabbit, possum, ray, man, pine_tree,
  seal, shrew, raccoon, shark, woman, willow_tree, whale, squirrel, skunk, trout,
]
max_train_per_class: 60
max_eval_per_class: 50
residual_samples: 0
