"""Tune the chains from their own draws: the coordinates, the step and the trajectories' length."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._family.whitening import Affine
from .potential import Position

_LEAST_STRETCH, _RANK = math.log(1.3), 96
LONGEST = 256


def unit_map(size: int) -> Affine:
    zero = torch.zeros(size, dtype=torch.float64)
    return Affine(zero, zero + 1, zero.new_zeros(0, 0), zero.new_zeros(size, 0))


def fitted_map(draws: Tensor, gradients: Tensor) -> Affine:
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
        leading_axes = (torch.svd_lowrank(each, min(_RANK, count // 2))[2] for each in (x, g))
        span = torch.linalg.qr(torch.cat(list(leading_axes), 1)).Q
    else:
        span = torch.eye(size, dtype=x.dtype)
    prior = torch.eye(span.shape[1], dtype=x.dtype) * max(size / 10, 1)
    of_x, of_g = ((each @ span).T @ (each @ span) + prior for each in (x, g))
    root, inverse = _power(of_g, 0.5), _power(of_g, -0.5)
    variances, axes = torch.linalg.eigh(inverse @ _power(root @ of_x @ root, 0.5) @ inverse)
    kept = variances.log().abs() / 2 > _LEAST_STRETCH
    return Affine(
        torch.zeros_like(scale), scale, variances[kept].sqrt().diag(), span @ axes[:, kept]
    )


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, axes = torch.linalg.eigh(matrix)
    return (axes * values.clamp_min(1e-12) ** exponent) @ axes.T


class JumpMeter:
    """Measures how far trajectories of each length move each latent, and its square."""

    def __init__(self, latents: Tensor, longest: int) -> None:
        self.centre, self.spread = latents.mean(0), latents.std(0).clamp_min(1e-300)
        self.variances = self._features(latents).var(0).clamp_min(1e-3)
        self.totals, self.count = latents.new_zeros(longest, len(self.variances)), 0

    def _features(self, latents: Tensor) -> Tensor:
        standard = ((latents - self.centre) / self.spread).nan_to_num().clamp(-3, 3)
        return torch.cat([standard, standard.abs()], 1)

    def watcher(self, start: Position) -> Callable[[Position, Tensor], None]:
        """What to show one trajectory from ``start``."""
        first, rows = self._features(start.latents), iter(self.totals)
        self.count += len(first)

        def watch(end: Position, chance: Tensor) -> None:
            next(rows).add_(chance @ (self._features(end.latents) - first).square())

        return watch

    def best_length(self) -> int:
        """The longest trajectory at which the slowest latent gains most for each step.

        Lengths are drawn evenly up to it, so that no latent returns to its start each time.
        """
        lengths = torch.arange(1, len(self.totals) + 1)
        moved = self.totals.cumsum(0) / (2 * self.count * self.variances * lengths[:, None])
        slowest = moved.topk(min(3, moved.shape[1]), largest=False).values.mean(1).clamp_max(1)
        gains = slowest / (2 - slowest) / (lengths + 4)  # A transition costs a few steps itself.
        return int((gains >= 0.9 * gains.max()).nonzero().max()) + 1
