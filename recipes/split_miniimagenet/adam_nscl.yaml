description: Adam-NSCL on 20-Split MiniImageNet
extends: _benchmark.yaml
method: adam_nscl
# The settings behind the paper's row are not known. The optimiser and rates are the method's own defaults.
method_args: {a: 30}
min_learning_rate: 1.0e-5  # a hundredth of the rate, as for the other methods
