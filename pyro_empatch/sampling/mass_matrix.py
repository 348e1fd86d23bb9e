"""The mass matrix that suits the chains' own draws: diagonal, but for a few directions."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ..posterior.whitening import Affine
from .bend import Bend

_LEAST_STRETCH, _RANK = math.log(1.3), 96
"""A direction is kept if its scale is off by this log factor. So many are looked for."""


def unit_map(size: int) -> Affine:
    zero = torch.zeros(size, dtype=torch.float64)
    return Affine(zero, zero + 1, zero.new_zeros(0, 0), zero.new_zeros(size, 0))


def fisher_map(draws: Tensor, gradients: Tensor) -> Affine:
    """The map under which ``draws`` [n, D] and their ``gradients`` have one covariance.

    That minimises the Fisher divergence from a standard normal (Seyboldt, Carlson and Carpenter),
    and is exact for a Gaussian with few draws. It is diagonal but for the extreme directions.
    """
    (count, size), sizes = draws.shape, gradients.norm(dim=1, keepdim=True)
    gradients = gradients / (sizes / (2 * sizes.quantile(0.9))).clamp_min(1)
    x, g = draws - draws.mean(0), gradients - gradients.mean(0)
    scale = ((x.square().sum(0) + 1) / (g.square().sum(0) + 1)) ** 0.25
    x, g = x / scale, g * scale
    if size > 2 * _RANK:
        leading_axes = (torch.svd_lowrank(rows, min(_RANK, count // 2))[2] for rows in (x, g))
        span = torch.linalg.qr(torch.cat(list(leading_axes), 1)).Q
    else:
        span = torch.eye(size, dtype=x.dtype)
    prior = torch.eye(span.shape[1], dtype=x.dtype) * max(size / 10, 1)
    of_x, of_g = ((rows @ span).T @ (rows @ span) + prior for rows in (x, g))
    root, inverse = _power(of_g, 0.5), _power(of_g, -0.5)
    variances, axes = torch.linalg.eigh(inverse @ _power(root @ of_x @ root, 0.5) @ inverse)
    kept = variances.log().abs() / 2 > _LEAST_STRETCH
    return Affine(
        torch.zeros_like(scale), scale, variances[kept].sqrt().diag(), span @ axes[:, kept]
    )


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, axes = torch.linalg.eigh(matrix)
    return (axes * values.clamp_min(1e-12) ** exponent) @ axes.T


@dataclass(frozen=True)
class MassMatrix:
    """M⁻¹ = A Aᵀ, where A is the ``guide``'s whitening after an ``adapted`` map.

    It holds where any ``bends`` have been straightened.
    """

    guide: Affine
    adapted: Affine
    bends: tuple[Bend, ...] = ()

    @classmethod
    def fitted(cls, guide: Affine, x: Tensor, grad: Tensor, bends: tuple[Bend, ...] = ()) -> Self:
        return cls(guide, fisher_map(guide.invert(x), guide.pull(grad)), bends)

    def push(self, momentum: Tensor) -> Tensor:
        return self.guide.push(self.adapted.push(momentum))

    def inverse(self, gradient: Tensor) -> Tensor:
        """M⁻¹ times each row."""
        if self.guide.basis is None:
            return gradient @ self._dense
        (basis, excess), scale = self._low_rank, self.adapted.scale
        scaled = self.guide.pull(gradient) * scale
        return self.guide.push((scaled + scaled.float() @ basis @ excess) * scale)

    @cached_property
    def _low_rank(self) -> tuple[Tensor, Tensor]:
        """The adapted part is I + their product. It is mild, so single precision will do."""
        basis, factor = self.adapted.basis, self.adapted.factor
        assert basis is not None
        return basis.float(), (factor @ factor.T @ basis.T - basis.T).float()

    @cached_property
    def _dense(self) -> Tensor:
        root = self.push(torch.eye(len(self.guide.loc), dtype=self.guide.loc.dtype))
        return root.T @ root
