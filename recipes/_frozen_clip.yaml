# The model of the DMNSP paper, for the rivals that leave it frozen. Each has its own schedule, as its defaults.
model_name_or_path: openai/clip-vit-base-patch16
seed: 32
