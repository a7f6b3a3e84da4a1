description: RanPAC on CIFAR-100 in 10 tasks, on the ImageNet-21k ViT
extends: _benchmark.yaml
method: ranpac
