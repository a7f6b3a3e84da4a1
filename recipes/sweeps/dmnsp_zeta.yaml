description: "DMNSP: the range of the coefficients"
# These values are this package's choice. Under Adam only those below about 1 can make a difference.
grid: {seed: [32, 33, 34]}
runs:
  - recipes: [cifar100/dmnsp]
    grid: {method_args.zeta: [0.1, 1, 10, 20, 30, 40, 50]}
