description: "DMNSP: TinyImageNet in 5, 10 and 20 steps"
grid: {seed: [32, 33, 34]}
runs:
  - recipes: [
      tinyimagenet/dmnsp, tinyimagenet/gpm, tinyimagenet/trgp, tinyimagenet/moe4adapters,
      tinyimagenet/moe4adapters+dmnsp,
    ]
    grid: {num_tasks: [6, 11, 21]}
