# A W&B sweep: `wandb sweep recipes/wandb/dmnsp.yaml`, and then `wandb agent` on each device.
# It searches on held-out training images, and leaves the test split alone.
program: hf_nullspace
command: ["${env}", "${interpreter}", -m, "${program}", train, cifar100/dmnsp, --report_to, wandb, "${args}"]
method: bayes
metric: {name: eval/last, goal: maximize}
parameters:
  validation_per_class: {value: 50}
  learning_rate: {distribution: log_uniform_values, min: 1.0e-4, max: 3.0e-3}
  method_args.p: {values: [0.005, 0.01, 0.05]}
