"""The training loop, and the optimiser hook that projects its steps."""
