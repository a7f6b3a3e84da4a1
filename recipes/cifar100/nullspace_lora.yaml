description: The default method on CIFAR-100 in 10 tasks, on SigLIP
extends: _benchmark.yaml
model_name_or_path: google/siglip-base-patch16-224
method: nullspace_lora
per_device_train_batch_size: 64
