description: SigLIP learns handwritten digits, two at a time, on any CPU
model_name_or_path: google/siglip-base-patch16-224
model_revision: 7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed
image_size: 96  # the digits have 8 pixels a side, so SigLIP's own 224 would add only time
dataset_name: digits
num_tasks: 5
max_train_per_class: 20
max_eval_per_class: 20
method: nullspace_lora
method_args: {min_gain: 0}  # digits are easy enough for the default to skip training
adapter_towers: [vision]
per_device_train_batch_size: 8
warmup_steps: 0.2  # below 1, a share of the steps
