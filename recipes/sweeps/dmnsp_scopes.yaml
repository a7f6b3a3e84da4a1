description: "DMNSP: one layer, all layers and dynamic coefficients, with their residuals"
grid: {seed: [32, 33, 34]}
runs:
  - recipes: [cifar100/dmnsp]
    grid: {method_args.scope: [single, multi, dynamic]}
  - recipes: [cifar100/finetune]
