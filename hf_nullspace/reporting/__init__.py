"""Tables, from `results.json` alone."""
