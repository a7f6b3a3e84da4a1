"""A LoRA's two factors at the start of a task. Shapes: I inputs, R the rank."""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from hf_nullspace.rules.base import Memory
from hf_nullspace.runtime.precision import exact_products
from hf_nullspace.subspace.projector import Dense, Projector, Thin


def active_factors(module: nn.Module) -> tuple[Any, Any] | None:
    """The layers A and B of a module's active LoRA; of several, those that train."""
    if not isinstance(module, LoraLayer):
        return None
    pairs: list[Any] = [
        (module.lora_A[key], module.lora_B[key]) for key in module.active_adapters if key in module.lora_A
    ]
    return max(pairs, key=lambda pair: pair[1].weight.requires_grad, default=None)


def start_lora(A: Tensor, B: Tensor, P: Thin, scale: float, memory: Memory, key: str) -> list[Projector]:
    """Keep changes of B from reaching old inputs through A. Returns the projectors that B needs for that.

    A fresh LoRA needs none, since it can start from A P. One that goes on from earlier tasks must keep its A, so a
    change D of B becomes D M, with M = A Aᵀ (A P⁻¹ Aᵀ)⁻¹. Of all that B can do, that is nearest to D A P, in the norm
    that P⁻¹ gives. M, or an empty tensor, stays in the memory until the task ends, so that a resumed task has it.
    """
    if not B.any():
        with exact_products(A.device):
            A.copy_(scale * P.to(A.device, torch.float32)(A.flatten(1).float()).view(A.shape))
        memory[key] = torch.zeros(0)
    elif key not in memory:
        # The trainer reports weights that are not finite, and the solver would only fail on them.
        A_RI, P = A.flatten(1).cpu().double().nan_to_num(0, 0, 0), P.to(torch.device("cpu"), torch.float64)
        inverse = Thin(P.basis_IK, 1 - 1 / (1 - P.strength_K).clamp(min=1e-7))
        memory[key] = scale * A_RI @ A_RI.mT @ torch.linalg.pinv(inverse(A_RI) @ A_RI.mT, hermitian=True)
    if not len(M_RR := memory[key]):
        return []
    return [Projector(B, Dense(M_RR.mT), "gradient"), Projector(B, Dense(M_RR), "update")]
