# A backbone on which a run takes a minute or two of one CPU core.
model_name_or_path: facebook/dinov2-small
image_size: 84
residual_samples: 0
per_device_eval_batch_size: 32
