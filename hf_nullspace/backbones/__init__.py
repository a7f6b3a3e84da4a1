"""From images to embeddings. Nothing here knows of a head or a rule, and nothing outside asks a backbone's kind."""

from hf_nullspace.backbones.base import Backbone
from hf_nullspace.backbones.checkpoint import Checkpoint
from hf_nullspace.backbones.conv.backbone import CONFIG, PROCESSOR, WEIGHTS, ConvBackbone
from hf_nullspace.backbones.pretrained import ADAPTER, ADAPTER_CONFIG, HEAD, PretrainedBackbone

NETWORK_FILES = (ADAPTER, ADAPTER_CONFIG, HEAD, WEIGHTS, CONFIG, PROCESSOR)


def backbone_class(checkpoint: Checkpoint) -> type[Backbone]:
    return ConvBackbone if checkpoint.is_conv else PretrainedBackbone
