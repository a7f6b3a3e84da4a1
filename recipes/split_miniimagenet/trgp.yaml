description: TRGP on 20-Split MiniImageNet
extends: _thresholds.yaml
method: trgp
method_args: {samples: 100, probe_samples: 500}
learning_rate: 0.1
