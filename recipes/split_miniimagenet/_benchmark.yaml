# 20-Split MiniImageNet (Vinyals et al., 2016): twenty tasks of five classes. The task is known at test time.
# The Hub's copy has other test images than the authors' files, so figures compare in kind, not digit for digit.
extends: ../_conv_protocol.yaml
model_name_or_path: resnet18
dataset_name: timm/mini-imagenet
image_column: image
label_column: label
train_split: train
test_split: validation
expected_classes: 100
expected_train_images: 50000
num_tasks: 20
class_order: 37
num_train_epochs: 200
validation_share: 0.02
patience: 5
lr_factor: 3
min_learning_rate: 1.0e-3
wordnet_names: [
  house finch, robin, triceratops, green mamba, harvestman, toucan, goose, jellyfish, nematode, king crab, dugong,
  Walker hound, Ibizan hound, Saluki, golden retriever, Gordon setter, komondor, boxer, Tibetan mastiff,
  French bulldog, malamute, dalmatian, Newfoundland, miniature poodle, white wolf, African hunting dog, Arctic fox,
  lion, meerkat, ladybug, rhinoceros beetle, ant, black-footed ferret, three-toed sloth, rock beauty,
  aircraft carrier, ashcan, barrel, beer bottle, bookshop, cannon, carousel, carton, catamaran, chime, clog,
  cocktail shaker, combination lock, crate, cuirass, dishrag, dome, electric guitar, file, fire screen, frying pan,
  garbage truck, hair slide, holster, horizontal bar, hourglass, iPod, lipstick, miniskirt, missile, mixing bowl,
  oboe, organ, parallel bars, pencil box, photocopier, poncho, prayer rug, reel, school bus, scoreboard, slot,
  snorkel, solar dish, spider web, stage, tank, theater curtain, tile roof, tobacco shop, unicycle, upright, vase,
  wok, worm fence, yawl, street sign, consomme, trifle, hotdog, orange, cliff, coral reef, bolete, ear,
]
