# ImageNet-R (Hendrycks et al., 2021). It has no official split, so its rows are permuted and a fifth is kept for tests.
# The DMNSP paper's order and prompt for this data are not known, so figures compare with its table in kind only.
dataset_name: axiong/imagenet-r
image_column: image
label_column: wnid
expected_classes: 200
expected_train_images: 24000
expected_test_images: 6000
name_column: class_name
clean_names: true
resplit_seed: 1993
num_tasks: 10
class_order: 1993
