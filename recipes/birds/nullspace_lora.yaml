description: The default method on 50 birds in 5 tasks, sized for a CPU
extends: ../_small_dinov2.yaml
method: nullspace_lora
dataset_name: data/cub50  # docs/results.md describes it
num_tasks: 5
