# The benchmark, for the methods that cut a spectrum.
extends: _benchmark.yaml
method_args: {epsilon: 0.985, epsilon_step: 0}
