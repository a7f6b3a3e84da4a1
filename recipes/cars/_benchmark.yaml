# Stanford Cars (Krause et al., 2013). The published settings have 7 and 14 tasks.
# The DMNSP paper's order and prompt for this data are not known, so figures compare with its table in kind only.
dataset_name: tanganke/stanford_cars
image_column: image
label_column: label
train_split: train
test_split: test
expected_classes: 196
expected_train_images: 8144
expected_test_images: 8041
clean_names: true
num_tasks: 7
class_order: 1993
