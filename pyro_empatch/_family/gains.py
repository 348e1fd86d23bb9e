"""Every layer's gains side by side, so that a deep network's are drawn in a few operations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from .._foreign import is_traced

Map = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class FlatGains:
    """The ``means`` [K, D] of the sites in ``sizes``, and the ``sigma`` that they share."""

    sizes: Mapping[str, int]
    means: Tensor
    sigma: Tensor | float = 0.0

    @staticmethod
    def mixed(offsets: Mapping[str, Tensor], mixing: Tensor) -> "FlatGains":
        """Those whose means are ``mixing @ offsets``, in full precision even under autocast."""
        means = _linear(
            torch.cat(list(offsets.values()), 1),
            lambda flat: (mixing[..., None] * flat).sum(1),
            lambda grad: (mixing.T[..., None] * grad).sum(1),
        )
        return FlatGains({name: own.shape[1] for name, own in offsets.items()}, means)

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Each site's part of the last dimension."""
        parts = flat.split_with_sizes(list(self.sizes.values()), -1)
        return dict(zip(self.sizes, parts, strict=True))

    def centres(self, index: Mapping[str, Tensor]) -> Tensor:
        """The means [N, D] of the components that ``index`` [N, 1 or C] names for each site."""
        each = torch.cat([index[name].expand(-1, size) for name, size in self.sizes.items()], 1)
        shape = self.means.shape
        return _linear(
            self.means,
            lambda means: means.gather(0, each),
            lambda grad: grad.new_zeros(shape).scatter_add(0, each, grad),
        )


def _linear(x: Tensor, function: Map, adjoint: Map) -> Tensor:
    plain = is_traced() or not (x.requires_grad and torch.is_grad_enabled())
    return function(x) if plain else _Linear.apply(x, function, adjoint)


class _Linear(torch.autograd.Function):
    """A linear map that autograd can pass through many times.

    Reentrant checkpointing does so once for each segment, and frees torch's own saved tensors.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, function: Map, adjoint: Map) -> Tensor:
        ctx.adjoint = adjoint  # type: ignore[attr-defined]
        return function(x)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(grad), None, None  # type: ignore[attr-defined]
