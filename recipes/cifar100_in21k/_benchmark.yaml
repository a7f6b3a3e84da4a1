# CIFAR-100 in 10 tasks on a ViT-B/16 pretrained on ImageNet-21k, in the class order of RanPAC and its successors.
extends: ../_cifar100_data.yaml
model_name_or_path: timm/vit_base_patch16_224.augreg_in21k
num_tasks: 10
class_order: 1993
