description: "GPCNS, Table 5: the Frobenius norm, and no top-k cut"
grid: {seed: [1, 2, 3, 4, 5]}
runs:
  - recipes: [
      split_cifar100/gpcns, split_cifar100/trgp+gpcns, split_cifar100/sgp+gpcns, split_miniimagenet/gpcns,
      split_miniimagenet/trgp+gpcns, split_miniimagenet/sgp+gpcns,
    ]
    grid: {method_args.norm: [nuclear, frobenius]}
  - recipes: [cifar100_superclass/gpcns, cifar100_superclass/trgp+gpcns, cifar100_superclass/sgp+gpcns]
    grid: {method_args.norm: [nuclear, frobenius]}
    settings: {scramble_pixels: true}
  - recipes: [
      split_cifar100/gpcns, split_cifar100/trgp+gpcns, split_cifar100/sgp+gpcns, split_miniimagenet/gpcns,
      split_miniimagenet/trgp+gpcns, split_miniimagenet/sgp+gpcns,
    ]
    grid: {method_args.cut: [false]}
  - recipes: [cifar100_superclass/gpcns, cifar100_superclass/trgp+gpcns, cifar100_superclass/sgp+gpcns]
    grid: {method_args.cut: [false]}
    settings: {scramble_pixels: true}
