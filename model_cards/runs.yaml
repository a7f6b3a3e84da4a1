# For each folder with a results.json: its `command`; a `label`, if it is a row of the package's own comparison; the
# `reason`, if it differs from a published figure; and any `note` for its card.
ablations/narrow_frozen_head:
  label: Frozen head, on the embedding alone
  command: >-
    python scripts/train_late_layers.py cifar100_small/soft_nullspace --dataset_name data/cifar100
    --num_train_epochs 0 --head_depth 0 --output_dir runs/ablations/narrow_frozen_head
ablations/frozen_head:
  label: Frozen head
  command: >-
    python scripts/train_late_layers.py cifar100_small/soft_nullspace --dataset_name data/cifar100
    --num_train_epochs 0 --output_dir runs/ablations/frozen_head
cifar100_small/soft_nullspace:
  label: "`soft_nullspace`, the default"
  command: python scripts/train_late_layers.py cifar100_small/soft_nullspace --dataset_name data/cifar100
  note: This run also filled the cache of the frozen layers, from which the others of its table read.
cifar100_small/dmnsp:
  label: "`dmnsp`"
  command: python scripts/train_late_layers.py cifar100_small/dmnsp --dataset_name data/cifar100
cifar100_small/multitask:
  label: "`multitask`, all classes at once"
  command: python scripts/train_late_layers.py cifar100_small/multitask --dataset_name data/cifar100
cifar100_superclass/gpcns:
  command: hf-nullspace train cifar100_superclass/gpcns --dataset_name data/cifar100 --scramble_pixels true
