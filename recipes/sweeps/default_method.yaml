description: The default method's settings, one at a time, on validation images of CIFAR-100
grid: {model_name_or_path: [google/siglip-base-patch16-224], validation_per_class: [50]}
runs:
  - recipes: [cifar100/soft_nullspace]
    grid: {head_depth: [0, 0.5, 0.75]}
  - recipes: [cifar100/soft_nullspace]
    grid: {method_args.softness: [300, 1000]}
  - recipes: [cifar100/soft_nullspace]
    grid: {num_train_epochs: [0, 3]}
  - recipes: [cifar100/soft_nullspace]
    settings: {adapter_towers: [vision, text]}
  - recipes: [cifar100/soft_nullspace]
    settings: {adapter_layers: [9, 10, 11]}
