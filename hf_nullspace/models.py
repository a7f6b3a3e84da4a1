"""Importing this registers the conv nets with transformers' Auto classes."""

from hf_nullspace.backbones.conv.net import ConvNet, ConvNetConfig

__all__ = ["ConvNet", "ConvNetConfig"]
