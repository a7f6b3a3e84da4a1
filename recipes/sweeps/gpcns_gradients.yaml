description: "GPCNS, Table 4: GPM and SGP on gradients in place of features"
grid: {seed: [1, 2, 3, 4, 5]}
runs:
  - recipes: [split_cifar100/gpm, split_cifar100/sgp, split_miniimagenet/gpm, split_miniimagenet/sgp]
  - recipes: [cifar100_superclass/gpm, cifar100_superclass/sgp]
    settings: {scramble_pixels: true}
  - recipes: [split_cifar100/gpm, split_cifar100/sgp]
    settings: {method_args.source: gradients, method_args.samples: 14}
  - recipes: [cifar100_superclass/gpm, cifar100_superclass/sgp]
    settings: {scramble_pixels: true, method_args.source: gradients, method_args.samples: 7}
  - recipes: [split_miniimagenet/gpm, split_miniimagenet/sgp]
    settings: {method_args.source: gradients, method_args.samples: 18}
