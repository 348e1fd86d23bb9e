"""The Gaussian prior on a lifted network's weights."""

import functools
from collections.abc import Sequence

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from .._data import Placement
from .._foreign import is_traced, norms


@functools.lru_cache(maxsize=1024)
def weight_prior(shape: torch.Size, place: Placement, scale: float) -> dist.TorchDistribution:
    with torch.inference_mode(False):
        zero = torch.zeros((), dtype=place.dtype, device=place.device)
        return dist.Normal(zero, zero + scale).expand(shape).to_event()


class _HalfSquaredNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*weights)
        return torch.stack(list(norms(weights))).square().sum() / 2

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(weight * grad for weight in ctx.saved_tensors)  # type: ignore[attr-defined]


def half_squared_norm(weights: Sequence[Tensor]) -> Tensor:
    """½ Σ‖w‖², as one node of the graph with one pass over the weights each way."""
    if is_traced():
        return torch.stack([weight.square().sum() for weight in weights]).sum() / 2
    return _HalfSquaredNorm.apply(*weights)
