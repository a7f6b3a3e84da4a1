"""Several adapters in a layer, mixed by a router, as in MoE4Adapters (Yu et al., CVPR 2024).

The experts lie side by side in one wide `down` and one wide `up`, so a projector acts on all of them at once.
Shapes: B images or prompts, T tokens, D the tower's width, E experts.
"""

from typing import Literal

import torch
from torch import Tensor, nn

Token = Literal["first", "last", "mean"]


class Router(nn.Module):
    """One vector of gates for each image or prompt, which sums to 1 over its `top_k` experts. Noisy in training."""

    def __init__(self, width: int, experts: int, top_k: int, token: Token) -> None:
        super().__init__()
        self.top_k, self.token = min(top_k, experts), token
        self.clean, self.noise = nn.Parameter(torch.zeros(width, experts)), nn.Parameter(torch.zeros(width, experts))

    def forward(self, hidden_BTD: Tensor) -> Tensor:
        read_BD = hidden_BTD.mean(1) if self.token == "mean" else hidden_BTD[:, 0 if self.token == "first" else -1]
        with torch.autocast(hidden_BTD.device.type, enabled=False):
            read_BD = read_BD.to(self.clean.dtype)
            logits_BE = read_BD @ self.clean
            if self.training:
                logits_BE = logits_BE + torch.randn_like(logits_BE) * (
                    nn.functional.softplus(read_BD @ self.noise) + 0.01
                )
            best_BK, chosen_BK = logits_BE.topk(self.top_k)
            return torch.zeros_like(logits_BE).scatter(1, chosen_BK, best_BK.softmax(1))


class GatedUp(nn.Linear):
    """Σ_e g_e (W_e u_e + b_e), as a linear map of `gated`: the units times their gates, and then the gates."""

    def __init__(self, bottleneck: int, experts: int, width: int, use_bias: bool) -> None:
        super().__init__(bottleneck * experts, width, bias=False)
        self.expert_bias = nn.Parameter(torch.zeros(width, experts)) if use_bias else None
        self.in_features += experts * use_bias

    @property
    def matrix(self) -> Tensor:
        return self.weight if self.expert_bias is None else torch.cat([self.weight, self.expert_bias], 1)

    def gated(self, units: Tensor, gates_BE: Tensor) -> Tensor:
        gates_BTE = gates_BE[:, None].expand(-1, units.shape[1], -1).to(units.dtype)
        scaled = (units.unflatten(2, (gates_BE.shape[1], -1)) * gates_BTE[..., None]).flatten(2)
        return scaled if self.expert_bias is None else torch.cat([scaled, gates_BTE], 2)

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.matrix)
