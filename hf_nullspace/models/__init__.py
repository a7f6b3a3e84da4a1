"""Backbones, adapters and heads. Nothing here knows of methods or of datasets.

Importing it registers the conv nets with transformers' Auto classes.
"""

from hf_nullspace.models.conv_net import ConvNet, ConvNetConfig

__all__ = ["ConvNet", "ConvNetConfig"]
