description: Adam-NSCL on CIFAR-100 Superclass
extends: _benchmark.yaml
method: adam_nscl
# The settings behind the paper's row are not known. The optimiser and rates are the method's own defaults.
method_args: {a: 30}
