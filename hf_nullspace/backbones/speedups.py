"""Cheaper forms of a frozen backbone's arithmetic. Each computes what the stock module computes.

Shapes: B images, T tokens, D the tower's width, H heads, E a head's width.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from hf_nullspace.backbones.packed_linear import PackedLinear, can_pack

_KNOWN_ATTENTION = ("clip", "siglip", "vit", "dinov2")


def speed_up(model: Any, layers: list[Any], device: torch.device, dtype: torch.dtype) -> None:
    """Change a backbone's frozen parts in place, for use under autocast to `dtype`. `layers` are its towers'."""
    adapters = {module for module in model.modules() if any(p.requires_grad for p in module.parameters(recurse=False))}
    if model.config.model_type == "siglip":
        model.vision_model.head = ProbePooling(model.vision_model.head)
    on_cpu = device.type == "cpu" and dtype == torch.bfloat16
    if on_cpu and model.config.model_type in _KNOWN_ATTENTION:
        model.set_attn_implementation("nullspace_cpu")
    # Autocast would cast these weights again on every pass. Norms and the residual stream stay in float32.
    for module in (module for layer in layers for module in layer.modules()):
        if type(module) is nn.Linear and module not in adapters:
            module.to(dtype)
            if on_cpu and can_pack():
                PackedLinear.adopt(module)
        elif on_cpu and type(module).__name__ == "SiglipMLP" and module.config.hidden_act == "gelu_pytorch_tanh":
            module.forward = partial(_fused_mlp, module)
        elif isinstance(module, LoraLayer) and dtype != torch.float32:
            module.cast_input_dtype_enabled = False  # autocast would only cast it back
    for module in model.modules():
        if isinstance(module, nn.Conv2d) and module not in adapters:
            # Without channels last, SigLIP's tokens come out transposed in memory and stay so through every layer.
            module.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _fused_mlp(mlp: Any, hidden_BTD: Tensor) -> Tensor:
    """Without gradients, the first product and its GELU are one kernel, unless something watches or adapts it."""
    idle = getattr(mlp.fc1, "disable_adapters", False) and not (mlp.fc1._forward_hooks or mlp.fc1._forward_pre_hooks)
    first = mlp.fc1.base_layer if idle else mlp.fc1
    if isinstance(first, PackedLinear) and first.is_fast and not hidden_BTD.requires_grad:
        return mlp.fc2(first.multiply(hidden_BTD.bfloat16(), gelu=True))
    return type(mlp).forward(mlp, hidden_BTD)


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
