# TinyImageNet (Le and Yang, 2015). The published settings are 5, 10 and 20 steps after the base: 6, 11 and 21 tasks.
dataset_name: zh-plus/tiny-imagenet
image_column: image
label_column: label
train_split: train
test_split: valid
expected_classes: 200
expected_train_images: 100000
expected_test_images: 10000
num_tasks: 6
initial_classes: 100
# Eighteen labels of the Hub's copy are not the ImageNet ones.
rename_classes: {
  n02666347: n02666196, n03373237: n02190166, n04465666: n04465501, n04598010: n04597913, n07056680: n04067472,
  n07646821: n01855672, n07647870: n03250847, n07657664: n07579787, n07975909: n02206856, n08496334: n02730930,
  n08620881: n03976657, n08742578: n02085620, n12520864: n02906734, n13001041: n07734744, n13652335: n03804744,
  n13652994: n02999410, n13719102: n01945685, n14991210: n07747607,
}
# The names and the order of DMNSP and MoE4Adapters. A class id is the rank of its WordNet id.
wordnet_names: [
  goldfish, fire salamander, American bullfrog, tailed frog, American alligator, boa constrictor, trilobite, scorpion,
  southern black widow, tarantula, centipede, goose, koala, jellyfish, brain coral, snail, slug, sea slug,
  American lobster, spiny lobster, black stork, king penguin, albatross, dugong, Chihuahua, Yorkshire Terrier,
  Golden Retriever, Labrador Retriever, German Shepherd Dog, Standard Poodle, tabby cat, Persian cat, Egyptian Mau,
  cougar, lion, brown bear, ladybug, fly, bee, grasshopper, stick insect, cockroach, praying mantis, dragonfly,
  monarch butterfly, sulphur butterfly, sea cucumber, guinea pig, pig, ox, bison, bighorn sheep, gazelle,
  arabian camel, orangutan, chimpanzee, baboon, African bush elephant, red panda, abacus, academic gown, altar, apron,
  backpack, baluster / handrail, barbershop, barn, barrel, basketball, bathtub, station wagon, lighthouse, beaker,
  beer bottle, bikini, binoculars, birdhouse, bow tie, brass memorial plaque, broom, bucket, high-speed train,
  butcher shop, candle, cannon, cardigan, automated teller machine, CD player, chain, storage chest,
  Christmas stocking, cliff dwelling, computer keyboard, candy store, convertible, construction crane, dam, desk,
  dining table, drumstick, dumbbell, flagpole, fountain, freight car, frying pan, fur coat, gas mask or respirator,
  go-kart, gondola, hourglass, iPod, rickshaw, kimono, lampshade, lawn mower, lifeboat, limousine, magnetic compass,
  maypole, military uniform, miniskirt, moving van, metal nail, neck brace, obelisk, oboe, pipe organ, parking meter,
  payphone, picket fence, pill bottle, plunger, pole, police van, poncho, soda bottle, potter's wheel, missile,
  punching bag, fishing casting reel, refrigerator, remote control, rocking chair, rugby ball, sandal, school bus,
  scoreboard, sewing machine, snorkel, sock, sombrero, space heater, spider web, sports car, through arch bridge,
  stopwatch, sunglasses, suspension bridge, swim trunks / shorts, syringe, teapot, teddy bear, thatched roof, torch,
  tractor, triumphal arch, trolleybus, turnstile, umbrella, vestment, viaduct, volleyball, water jug, water tower,
  wok, wooden spoon, comic book, plate, guacamole, ice cream, popsicle, pretzel, mashed potatoes, cauliflower,
  bell pepper, mushroom, orange, lemon, banana, pomegranate, meatloaf, pizza, pot pie, espresso, mountain, cliff,
  coral reef, lakeshore, beach, acorn,
]
class_order: [
  31, 40, 0, 112, 161, 138, 144, 72, 128, 71, 68, 87, 86, 12, 99, 170, 69, 57, 122, 188, 131, 74, 62, 96, 108, 89, 92,
  56, 153, 156, 47, 27, 91, 44, 13, 114, 173, 70, 42, 48, 105, 184, 23, 2, 189, 82, 16, 182, 39, 93, 67, 139, 169, 9,
  63, 34, 90, 88, 155, 159, 160, 58, 174, 6, 98, 195, 141, 166, 118, 149, 179, 132, 196, 171, 140, 172, 45, 64, 101,
  35, 17, 21, 190, 135, 150, 143, 59, 55, 75, 4, 178, 164, 111, 25, 180, 54, 3, 11, 119, 73, 38, 81, 19, 115, 20, 126,
  146, 136, 104, 28, 193, 194, 15, 176, 26, 187, 157, 43, 24, 129, 5, 151, 124, 181, 137, 134, 36, 94, 10, 52, 14, 18,
  85, 60, 117, 53, 7, 183, 123, 125, 78, 116, 162, 152, 113, 197, 65, 41, 191, 106, 163, 97, 175, 32, 33, 192, 142,
  102, 145, 199, 66, 37, 80, 8, 103, 107, 77, 84, 148, 133, 50, 177, 49, 83, 168, 198, 165, 46, 100, 158, 121, 51,
  109, 61, 76, 22, 147, 1, 186, 110, 167, 120, 95, 79, 154, 30, 127, 185, 29, 130,
]
