description: All 15 conv methods on a part of 10-Split CIFAR-100 that suits a CPU
runs:
  - recipes:
      - split_cifar100/finetune
      - split_cifar100/gpcns
      - split_cifar100/gpm+gpcns
      - split_cifar100/sgp+gpcns
      - split_cifar100/trgp+gpcns
      - split_cifar100/gpm
      - split_cifar100/sgp
      - split_cifar100/trgp
      - split_cifar100/cgp
      - split_cifar100/adam_nscl
      - split_cifar100/owm
      - split_cifar100/fs_dgpm
      - split_cifar100/agem
      - split_cifar100/er_res
      - split_cifar100/multitask
    settings: {max_classes: 40, num_tasks: 4, max_train_per_class: 100, num_train_epochs: 8}
