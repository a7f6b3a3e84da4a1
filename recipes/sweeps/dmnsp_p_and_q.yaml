description: "DMNSP, Table 1: p and q"
grid: {seed: [32, 33, 34]}
runs:
  - recipes: [cifar100/dmnsp]
    grid: {num_tasks: [10, 20, 50], method_args.q: [0.005, 0.01, 0.05, 0.1]}
  - recipes: [cifar100/dmnsp]
    grid: {num_tasks: [10, 20, 50], method_args.p: [0.005, 0.05, 0.1]}
