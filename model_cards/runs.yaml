# For each folder with a results.json: its `command`; its label under `rivals` or `parts`, if it is a row of that table
# in docs/results.md; the `reason`, if it differs from a published figure; and any `note` for its card.
signs/nullspace_lora:
  rivals: '`nullspace_lora`, the default'
  parts: The default
  command: hf-nullspace train signs/nullspace_lora --output_dir runs/signs/nullspace_lora
signs/nullspace_lora_seed33:
  rivals: '`nullspace_lora`, the default'
  parts: The default
  command: hf-nullspace train signs/nullspace_lora --seed 33 --output_dir runs/signs/nullspace_lora_seed33
signs/nullspace_lora_seed34:
  rivals: '`nullspace_lora`, the default'
  parts: The default
  command: hf-nullspace train signs/nullspace_lora --seed 34 --output_dir runs/signs/nullspace_lora_seed34
signs/frozen_head:
  rivals: Its head, with no training
  command: hf-nullspace train signs/nullspace_lora --method zero_shot --head gaussian --output_dir runs/signs/frozen_head
signs/ranpac:
  rivals: '`ranpac`'
  command: hf-nullspace train signs/nullspace_lora --method ranpac --output_dir runs/signs/ranpac
signs/soft_nullspace:
  rivals: '`soft_nullspace`'
  command: hf-nullspace train signs/nullspace_lora --method soft_nullspace --output_dir runs/signs/soft_nullspace
signs/dmnsp:
  rivals: '`dmnsp --head gaussian`'
  command: hf-nullspace train signs/nullspace_lora --method dmnsp --head gaussian --output_dir runs/signs/dmnsp
signs/finetune:
  rivals: '`finetune --head gaussian`'
  command: hf-nullspace train signs/nullspace_lora --method finetune --head gaussian --output_dir runs/signs/finetune
birds/nullspace_lora:
  rivals: '`nullspace_lora`, the default'
  command: hf-nullspace train birds/nullspace_lora --output_dir runs/birds/nullspace_lora
birds/nullspace_lora_seed33:
  rivals: '`nullspace_lora`, the default'
  command: hf-nullspace train birds/nullspace_lora --seed 33 --output_dir runs/birds/nullspace_lora_seed33
birds/frozen_head:
  rivals: Its head, with no training
  command: hf-nullspace train birds/nullspace_lora --method zero_shot --head gaussian --output_dir runs/birds/frozen_head
birds/ranpac:
  rivals: '`ranpac`'
  command: hf-nullspace train birds/nullspace_lora --method ranpac --output_dir runs/birds/ranpac
birds/soft_nullspace:
  rivals: '`soft_nullspace`'
  command: hf-nullspace train birds/nullspace_lora --method soft_nullspace --output_dir runs/birds/soft_nullspace
four_domains/nullspace_lora:
  rivals: '`nullspace_lora`, the default'
  parts: The default
  command: hf-nullspace train four_domains/nullspace_lora --output_dir runs/four_domains/nullspace_lora
four_domains/nullspace_lora_seed33:
  rivals: '`nullspace_lora`, the default'
  parts: The default
  command: hf-nullspace train four_domains/nullspace_lora --seed 33 --output_dir runs/four_domains/nullspace_lora_seed33
four_domains/frozen_head:
  rivals: Its head, with no training
  command: hf-nullspace train four_domains/nullspace_lora --method zero_shot --head gaussian --output_dir runs/four_domains/frozen_head
four_domains/ranpac:
  rivals: '`ranpac`'
  command: hf-nullspace train four_domains/nullspace_lora --method ranpac --output_dir runs/four_domains/ranpac
four_domains/soft_nullspace:
  rivals: '`soft_nullspace`'
  command: hf-nullspace train four_domains/nullspace_lora --method soft_nullspace --output_dir runs/four_domains/soft_nullspace
four_domains/no_projection:
  parts: Without the projectors
  command: hf-nullspace train four_domains/nullspace_lora --method_args.input_softness null --method_args.output_softness null --output_dir runs/four_domains/no_projection
four_domains/no_average:
  parts: Without the trailing average
  command: hf-nullspace train four_domains/nullspace_lora --adapter_average 1 --output_dir runs/four_domains/no_average
signs_in_20/nullspace_lora:
  rivals: '`nullspace_lora`, the default'
  command: hf-nullspace train signs/nullspace_lora --num_tasks 20 --max_eval_per_class 20 --output_dir runs/signs_in_20/nullspace_lora
signs_in_20/frozen_head:
  rivals: Its head, with no training
  command: hf-nullspace train signs/nullspace_lora --num_tasks 20 --max_eval_per_class 20 --method zero_shot --head gaussian --output_dir runs/signs_in_20/frozen_head
signs_in_20/ranpac:
  rivals: '`ranpac`'
  command: hf-nullspace train signs/nullspace_lora --num_tasks 20 --max_eval_per_class 20 --method ranpac --output_dir runs/signs_in_20/ranpac
quickstart/nullspace_lora:
  command: make quickstart
cifar100_superclass/gpcns:
  command: hf-nullspace train cifar100_superclass/gpcns --dataset_name data/cifar100 --scramble_pixels true
cifar100_superclass/sgp+gpcns:
  command: hf-nullspace train cifar100_superclass/sgp+gpcns --dataset_name data/cifar100 --scramble_pixels true --output_dir runs/cifar100_superclass/sgp+gpcns
signs_siglip/nullspace_lora:
  command: hf-nullspace train signs/nullspace_lora --model_name_or_path google/siglip-base-patch16-224 --image_size 224 --max_train_per_class 20 --max_eval_per_class 10 --output_dir runs/signs_siglip/nullspace_lora
birds/nullspace_lora_seed34:
  rivals: '`nullspace_lora`, the default'
  command: hf-nullspace train birds/nullspace_lora --seed 34 --output_dir runs/birds/nullspace_lora_seed34
four_domains/nullspace_lora_seed34:
  rivals: '`nullspace_lora`, the default'
  parts: The default
  command: hf-nullspace train four_domains/nullspace_lora --seed 34 --output_dir runs/four_domains/nullspace_lora_seed34
signs_in_20/nullspace_lora_seed33:
  rivals: '`nullspace_lora`, the default'
  command: hf-nullspace train signs/nullspace_lora --num_tasks 20 --max_eval_per_class 20 --seed 33 --output_dir runs/signs_in_20/nullspace_lora_seed33
signs_in_20/nullspace_lora_seed34:
  rivals: '`nullspace_lora`, the default'
  command: hf-nullspace train signs/nullspace_lora --num_tasks 20 --max_eval_per_class 20 --seed 34 --output_dir runs/signs_in_20/nullspace_lora_seed34
signs/no_projection:
  parts: Without the projectors
  command: hf-nullspace train signs/nullspace_lora --method_args.input_softness null --method_args.output_softness null --output_dir runs/signs/no_projection
signs/no_average:
  parts: Without the trailing average
  command: hf-nullspace train signs/nullspace_lora --adapter_average 1 --output_dir runs/signs/no_average
signs/no_crops:
  parts: Without the crops
  command: hf-nullspace train signs/nullspace_lora --min_crop_area 1 --output_dir runs/signs/no_crops
