description: The default method on signs, birds, CIFAR-100 and TinyImageNet in turn, sized for a CPU
extends: ../_small_dinov2.yaml
method: nullspace_lora
dataset_name: data/four_domains  # scripts/make_four_domains.py writes it
num_tasks: 4
