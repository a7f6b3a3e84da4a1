description: RAPF on Stanford Cars in 7 tasks
extends: [../_frozen_clip.yaml, _benchmark.yaml]
method: rapf
# RAPF has no settings for this data. The defaults are those for ImageNet-R, with the replay suited to the task.
