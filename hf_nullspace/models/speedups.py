"""Cheaper forms of a frozen backbone's arithmetic. Each computes what the stock module computes.

Shapes: B images, T tokens, D the tower's width, H heads, E a head's width.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from hf_nullspace.models.packed_linear import PackedLinear, can_pack


def speed_up(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Change a CLIP or SigLIP model in place, for use under autocast to `dtype` with its own weights frozen."""
    vision = model.vision_model
    if hasattr(vision, "head"):
        vision.head = ProbePooling(vision.head)
    # Autocast would cast these weights again on every pass. Norms and the residual stream stay in float32.
    for part in (vision.embeddings, vision.encoder, model.text_model.encoder):
        for module in part.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                module.to(dtype)
    # Otherwise SigLIP's tokens come out transposed in memory, and stay so through every layer.
    vision.embeddings.patch_embedding.to(memory_format=torch.channels_last)
    if device.type == "cpu" and dtype == torch.bfloat16:
        model.set_attn_implementation("nullspace_cpu")
        if can_pack():
            for tower in (vision, model.text_model):
                _pack_layers(tower)


def _pack_layers(tower: Any) -> None:
    fuse_gelu = tower.config.hidden_act == "gelu_pytorch_tanh"
    for layer in tower.encoder.layers:
        for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
            setattr(layer.self_attn, name, PackedLinear(getattr(layer.self_attn, name)))
        layer.mlp.fc1, layer.mlp.fc2 = PackedLinear(layer.mlp.fc1, fuse_gelu), PackedLinear(layer.mlp.fc2)
        if fuse_gelu:
            layer.mlp.activation_fn = nn.Identity()


class ProbePooling(nn.Module):
    """SigLIP's attention-pooling head, in float32, without projecting each token to a key and a value.

    There is one query, a constant. So head h scores a token x by x · (W_kᵀ q_h), where the key's bias cancels in the
    softmax, and its output is W_v (Σ_t a_t x_t) + b_v. The stock module also copies its frozen weights once per token.
    """

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.probe, self.attention, self.layernorm, self.mlp = head.probe, head.attention, head.layernorm, head.mlp

    def forward(self, hidden_BTD: Tensor) -> Tensor:
        attention = self.attention
        query_HED, key_HED, value_HED = attention.in_proj_weight.unflatten(0, (3, attention.num_heads, -1))
        query_bias_HE, _, value_bias_HE = attention.in_proj_bias.unflatten(0, (3, attention.num_heads, -1))
        with torch.autocast(hidden_BTD.device.type, enabled=False):
            hidden_BTD = hidden_BTD.float()
            query_HE = (query_HED @ self.probe.flatten() + query_bias_HE) * attention.head_dim**-0.5
            weights_BTH = (hidden_BTD @ torch.einsum("he,hed->dh", query_HE, key_HED)).softmax(1)
            values_BHE = torch.einsum("bhd,hed->bhe", weights_BTH.mT @ hidden_BTD, value_HED) + value_bias_HE
            pooled_BD = attention.out_proj(values_BHE.flatten(1))
            return pooled_BD + self.mlp(self.layernorm(pooled_BD))


def _cpu_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    """Two plain products, which reach the CPU's bf16 units where torch's fused attention runs at float32 speed."""
    if mask is not None or options.get("is_causal") or options.get("dropout"):
        return sdpa_attention_forward(module, query, key, value, mask, scaling=scaling, **options)
    return (((query * scaling).contiguous() @ key.contiguous().mT).softmax(-1) @ value).transpose(1, 2), None


AttentionInterface.register("nullspace_cpu", _cpu_attention)
AttentionMaskInterface.register("nullspace_cpu", sdpa_mask)
