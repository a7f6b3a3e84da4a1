description: Adam-NSCL on 10-Split CIFAR-100
extends: _benchmark.yaml
method: adam_nscl
# The settings behind the paper's row are not known. The optimiser and rates are the method's own defaults.
method_args: {a: 10}
