description: "DMNSP, Table 3: the rivals on CIFAR-100 and ImageNet-R"
grid: {seed: [32, 33, 34]}
runs:
  - recipes: [
      cifar100/moe4adapters, cifar100/clap4clip, cifar100/rapf, cifar100/proof, cifar100/gpm, cifar100/dmnsp,
      imagenet_r/moe4adapters, imagenet_r/clap4clip, imagenet_r/rapf, imagenet_r/proof, imagenet_r/gpm,
      imagenet_r/dmnsp,
    ]
