"""Backbones, PEFT adapters and heads. Nothing here knows of methods or data."""
