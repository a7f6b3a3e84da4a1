description: "DMNSP: CIFAR-100 in 10, 20 and 50 tasks, with the curves by task"
grid: {seed: [32, 33, 34]}
runs:
  - recipes: [cifar100/dmnsp, cifar100/gpm, cifar100/trgp]
    grid: {num_tasks: [10, 20, 50]}
  - recipes: [cifar100/moe4adapters, cifar100/moe4adapters+dmnsp]
    grid: {num_tasks: [10, 20]}
  - recipes: [cifar100/moe4adapters, cifar100/moe4adapters+dmnsp]
    settings: {num_tasks: 50, per_device_train_batch_size: 64}
