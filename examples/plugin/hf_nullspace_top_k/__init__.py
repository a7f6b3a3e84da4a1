"""The entry point. It names the rule's class as text, so that `hf-nullspace list` does not import torch."""

from hf_nullspace import register_method

register_method("top_k", "hf_nullspace_top_k.rule:TopK", "Blocks the strongest input directions of each earlier task")
