# CUB-200-2011 (Wah et al., 2011). The published settings have 5 and 10 tasks.
# The DMNSP paper's order and prompt for this data are not known, so figures compare with its table in kind only.
dataset_name: bentrevett/caltech-ucsd-birds-200-2011
image_column: image
label_column: label
train_split: train
test_split: test
expected_classes: 200
expected_train_images: 5994
expected_test_images: 5794
clean_names: true
num_tasks: 10
class_order: 1993
