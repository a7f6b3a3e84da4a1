description: The default method on 43 traffic signs in 5 tasks, sized for a CPU
extends: ../_small_dinov2.yaml
method: nullspace_lora
dataset_name: data/gtsrb_cut  # docs/results.md describes it
num_tasks: 5
max_train_per_class: 40
