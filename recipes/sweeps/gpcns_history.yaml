description: "GPCNS, Table 3: with and without H"
grid: {seed: [1, 2, 3, 4, 5]}
runs:
  - recipes: [split_cifar100/gpcns, split_miniimagenet/gpcns]
    grid: {method_args.history: [true, false]}
  - recipes: [cifar100_superclass/gpcns]
    grid: {method_args.history: [true, false]}
    settings: {scramble_pixels: true}
