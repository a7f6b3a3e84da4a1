"""Sources, task splits, the pixel cache and preprocessing. Nothing here knows of models or methods."""
