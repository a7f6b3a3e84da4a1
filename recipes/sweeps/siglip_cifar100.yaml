description: Every method on SigLIP and all of CIFAR-100 in 10 tasks, and some in 50
grid: {model_name_or_path: [google/siglip-base-patch16-224]}
runs:
  - recipes: [
      cifar100/nullspace_lora,
      cifar100/soft_nullspace, cifar100/dmnsp, cifar100/multitask, cifar100/zero_shot, cifar100/finetune,
      cifar100/gpcns, cifar100/gpm, cifar100/trgp, cifar100/moe4adapters, cifar100/moe4adapters+dmnsp, cifar100/rapf,
      cifar100/clap4clip, cifar100/proof,
    ]
  - recipes: [cifar100/nullspace_lora]
    settings: {num_train_epochs: 0}
  - recipes: [cifar100/nullspace_lora, cifar100/dmnsp, cifar100/finetune]
    settings: {num_tasks: 50}
  - recipes: [cifar100/dmnsp]
    grid: {num_tasks: [10, 50], method_args.freeze_after: [5]}
