# The model and schedule of the DMNSP paper, which every method on adapters shares.
model_name_or_path: openai/clip-vit-base-patch16
prompt: "a bad photo of a {}."
adapter_towers: [vision, text]
adapter_bottleneck: 64
adapter_dropout: 0.1
min_crop_area: 0.9
learning_rate: 1.0e-3
weight_decay: 0
max_grad_norm: 0
lr_scheduler_type: cosine
warmup_steps: 30
num_train_epochs: 4
per_device_train_batch_size: 128
seed: 32
