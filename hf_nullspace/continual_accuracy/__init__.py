"""The folder that `evaluate.load(hf_nullspace.METRIC_PATH)` reads."""
