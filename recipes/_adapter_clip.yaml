# The model and schedule of the DMNSP paper, which every method on adapters shares.
# Its towers (both), crop (0.9) and epochs (4) are the package's defaults. They are left out here so that
# `--method soft_nullspace` gets that method's own.
model_name_or_path: openai/clip-vit-base-patch16
prompt: "a bad photo of a {}."
adapter_bottleneck: 64
adapter_dropout: 0.1
learning_rate: 1.0e-3
weight_decay: 0
max_grad_norm: 0
lr_scheduler_type: cosine
warmup_steps: 30
per_device_train_batch_size: 128
seed: 32
