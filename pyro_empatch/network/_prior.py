"""The Gaussian prior on a lifted network's weights."""

from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor


def weight_prior(weight: Tensor, scale: float) -> Any:
    with torch.inference_mode(False):
        zero = torch.zeros((), dtype=weight.dtype, device=weight.device)
        return dist.Normal(zero, zero + scale).expand(weight.shape).to_event()


class _HalfSquaredNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*weights)
        return torch.stack(torch._foreach_norm(weights)).square().sum() / 2

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(weight * grad for weight in ctx.saved_tensors)


def half_squared_norm(weights: Sequence[Tensor]) -> Tensor:
    """½ Σ‖w‖², as one node of the graph with one pass over the weights each way."""
    if torch.jit.is_tracing() or torch.compiler.is_compiling():
        return torch.stack([weight.square().sum() for weight in weights]).sum() / 2
    return _HalfSquaredNorm.apply(*weights)
