description: The untrained model on Stanford Cars in 7 tasks
extends: [../_adapter_clip.yaml, _benchmark.yaml]
method: zero_shot
