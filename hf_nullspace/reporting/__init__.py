"""Tables, plots and pages, from `results.json` alone."""
