"""The parts of `scripts/benchmark.py`. Each yields rows of its table."""
