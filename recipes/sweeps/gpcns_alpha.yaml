description: "GPCNS: alpha on MiniImageNet"
grid: {seed: [1, 2, 3, 4, 5]}
runs:
  - recipes: [split_miniimagenet/gpcns, split_miniimagenet/trgp+gpcns]
    grid: {method_args.alpha: [1, 1.5, 3, 4.5, 6]}
