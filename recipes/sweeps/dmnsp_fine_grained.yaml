description: "DMNSP, Table 2: CUB-200 and Stanford Cars"
grid: {seed: [32, 33, 34]}
runs:
  - recipes: [cub200/moe4adapters, cub200/gpm, cub200/dmnsp]
    grid: {num_tasks: [5, 10]}
  - recipes: [cars/moe4adapters, cars/gpm, cars/dmnsp]
    grid: {num_tasks: [7, 14]}
