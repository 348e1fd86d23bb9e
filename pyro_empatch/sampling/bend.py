"""Straighten a curved ridge that the chains' own draws show.

Where the other latents' centre follows one scalar along a curve, no mass matrix suits all of it. A
shear by a function of that scalar does, and keeps volumes. It is the simplest triangular transport
map (Parno and Marzouk, 2018).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_REACH = 3.0
"""Beyond about so many deviations of the scalar, where draws are few, the curve is straight."""
_LEAST_GAIN, _RIDGE = 0.3, 3.0


class Bend(NamedTuple):
    """y = x + (t − s, s², s³) ``curves``, where t is x's standardised ``scalar``, which y keeps.

    s is t, levelled off.
    """

    scalar: int
    mean: Tensor
    deviation: Tensor
    curves: Tensor

    def features(self, points: Tensor) -> Tensor:
        t = (points[:, self.scalar, None] - self.mean) / self.deviation
        s = _REACH * (t / _REACH).tanh()
        return torch.cat([t - s, square := s * s, square * s], 1)

    def pull(self, points: Tensor, gradient: Tensor) -> Tensor:
        """A gradient in y as one in x, at ``points`` of either."""
        level = ((points[:, self.scalar] - self.mean) / (_REACH * self.deviation)).tanh()
        s, (linear, square, cube) = _REACH * level, self.curves @ gradient.T
        by_t = linear + (1 - level * level) * (s * (2 * square + 3 * s * cube) - linear)
        pulled = gradient.clone()
        pulled[:, self.scalar] += by_t / self.deviation
        return pulled


def straightened(bends: Sequence[Bend], y: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The points and their gradient, with each of the ``bends`` undone in turn."""
    for bend in bends:
        y, gradient = y - bend.features(y) @ bend.curves, bend.pull(y, gradient)
    return y, gradient


def bent(bends: Sequence[Bend], x: Tensor) -> Tensor:
    for bend in reversed(bends):
        x = x.addmm(bend.features(x), bend.curves)
    return x


def find_bend(
    scalar: int, x: Tensor, gradient: Tensor, covariance: Callable[[Tensor], Tensor]
) -> Bend | None:
    """The bend along a ``scalar`` of draws [n, D], if it frees that scalar on other chains' draws.

    The draws come chain by chain. ``covariance`` multiplies rows by about their covariance.
    """
    half = len(x) // 2
    trial, unseen = (
        _fitted(scalar, x[:half], gradient[:half], covariance),
        (x[half:], gradient[half:]),
    )
    after = _information(scalar, *straightened([trial], *unseen))
    is_better = after < (1 - _LEAST_GAIN) * _information(scalar, *unseen)
    return _fitted(scalar, x, gradient, covariance) if is_better else None


def _information(scalar: int, x: Tensor, gradient: Tensor) -> float:
    """The variance of the score, as the others follow a ``scalar`` linearly. At best it is 1."""
    centred = x - x.mean(0)
    slope = centred[:, scalar] @ centred / (len(x) * centred[:, scalar].std())
    squares = (gradient @ slope).square()
    return float(squares.clamp_max(squares.nanquantile(0.99)).mean())


def _fitted(
    scalar: int, x: Tensor, gradient: Tensor, covariance: Callable[[Tensor], Tensor]
) -> Bend:
    """By regression, after a Newton step that holds the scalar has taken out most of the noise."""
    bend = Bend(scalar, x[:, scalar].mean(), x[:, scalar].std(), x.new_zeros(3, x.shape[1]))
    step, along = covariance(gradient), covariance((torch.arange(x.shape[1]) == scalar).to(x)[None])
    centres = x + step - step[:, scalar, None] * along / along[0, scalar]
    t = (x[:, scalar, None] - bend.mean) / bend.deviation
    design = torch.cat([torch.ones_like(t), t, bend.features(x)], 1)
    ridge = _RIDGE * x.new_tensor([0, 0, 1, 1, 1]).diag()
    curves = torch.linalg.solve(design.T @ design + ridge, design.T @ centres)[2:]
    return bend._replace(curves=curves.index_fill(1, torch.tensor(scalar), 0))
