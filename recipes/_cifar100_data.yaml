# CIFAR-100 (Krizhevsky, 2009), as the Hub has it.
dataset_name: uoft-cs/cifar100
image_column: img
label_column: fine_label
train_split: train
test_split: test
expected_classes: 100
expected_train_images: 50000
expected_test_images: 10000
rename_classes: {cra: crab}  # misspelt in the Hub's copy
