# What the GPCNS paper's benchmarks share. Plain SGD at a constant rate, with no augmentation, is the conv nets' default.
per_device_train_batch_size: 64
eval_batch_statistics: true
seed: 1
