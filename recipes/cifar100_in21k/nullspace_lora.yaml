description: The default method on CIFAR-100 in 10 tasks, on the ImageNet-21k ViT
extends: _benchmark.yaml
method: nullspace_lora
per_device_train_batch_size: 64
