# The prompts of the methods that take several.
method_args:
  templates:
    - itap of a {}.
    - a bad photo of the {}.
    - a origami {}.
    - a photo of the large {}.
    - a {} in a video game.
    - art of the {}.
    - a photo of the small {}.
