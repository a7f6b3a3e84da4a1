description: "GPCNS, Table 1, with its curves, times and memory"
grid: {seed: [1, 2, 3, 4, 5]}
runs:
  - recipes: [
      split_cifar100/multitask, split_cifar100/owm, split_cifar100/agem, split_cifar100/er_res,
      split_cifar100/adam_nscl, split_cifar100/gpm, split_cifar100/fs_dgpm, split_cifar100/cgp, split_cifar100/trgp,
      split_cifar100/sgp, split_cifar100/gpcns, split_cifar100/gpm+gpcns, split_cifar100/trgp+gpcns,
      split_cifar100/sgp+gpcns, split_cifar100/finetune, split_miniimagenet/multitask, split_miniimagenet/owm,
      split_miniimagenet/agem, split_miniimagenet/er_res, split_miniimagenet/adam_nscl, split_miniimagenet/gpm,
      split_miniimagenet/fs_dgpm, split_miniimagenet/cgp, split_miniimagenet/trgp, split_miniimagenet/sgp,
      split_miniimagenet/gpcns, split_miniimagenet/gpm+gpcns, split_miniimagenet/trgp+gpcns,
      split_miniimagenet/sgp+gpcns, split_miniimagenet/finetune,
    ]
  - recipes: [
      cifar100_superclass/multitask, cifar100_superclass/owm, cifar100_superclass/agem, cifar100_superclass/er_res,
      cifar100_superclass/adam_nscl, cifar100_superclass/gpm, cifar100_superclass/fs_dgpm, cifar100_superclass/cgp,
      cifar100_superclass/trgp, cifar100_superclass/sgp, cifar100_superclass/gpcns, cifar100_superclass/gpm+gpcns,
      cifar100_superclass/trgp+gpcns, cifar100_superclass/sgp+gpcns, cifar100_superclass/finetune,
    ]
    settings: {scramble_pixels: true}
