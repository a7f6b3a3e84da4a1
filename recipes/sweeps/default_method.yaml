description: The default method, its rivals and its parts, on three small benchmarks that a CPU can run
runs:
  - recipes: [signs/nullspace_lora, birds/nullspace_lora, four_domains/nullspace_lora]
    grid: {seed: [32, 33, 34]}
  - recipes: [signs/nullspace_lora, birds/nullspace_lora, four_domains/nullspace_lora]
    grid: {method: [zero_shot, soft_nullspace, dmnsp, finetune], head: [gaussian]}
  - recipes: [signs/nullspace_lora, birds/nullspace_lora, four_domains/nullspace_lora]
    settings: {method: ranpac}
  - recipes: [signs/nullspace_lora]
    grid: {num_tasks: [20], method: [nullspace_lora, soft_nullspace, ranpac]}
  - recipes: [signs/nullspace_lora, four_domains/nullspace_lora]
    settings: {method_args.input_softness: null, method_args.output_softness: null}
  - recipes: [signs/nullspace_lora, four_domains/nullspace_lora]
    settings: {adapter_average: 1}
  - recipes: [signs/nullspace_lora, four_domains/nullspace_lora]
    settings: {method_args.guard: false}
  - recipes: [signs/nullspace_lora, four_domains/nullspace_lora]
    settings: {min_crop_area: 1}
