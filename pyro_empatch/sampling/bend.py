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
"""Beyond about so many deviations of the scalar, where draws are few, the curve is a parabola."""
_LEAST_GAIN, _RIDGES = 0.3, (0, 0, 3, 3, 3, 0.3)
"""The regression's penalties: none on a straight line, and little on a parabola."""
_MOST_TRIED, _LEAST_INFORMATION = 3, 1.5


class Bend(NamedTuple):
    """y = x + (t − s, s², s³, t²) ``curves``, where t is x's standardised ``scalar``.

    y keeps that scalar. s is t, levelled off.
    """

    scalar: int
    mean: Tensor
    deviation: Tensor
    curves: Tensor

    def features(self, points: Tensor) -> Tensor:
        t = (points[:, self.scalar, None] - self.mean) / self.deviation
        s = _REACH * (t / _REACH).tanh()
        return torch.cat([t - s, square := s * s, square * s, t * t], 1)

    def pull(self, points: Tensor, gradient: Tensor) -> Tensor:
        """A gradient in y as one in x, at ``points`` of either."""
        t = (points[:, self.scalar] - self.mean) / self.deviation
        level = (t / _REACH).tanh()
        s, (linear, square, cube, parabola) = _REACH * level, self.curves @ gradient.T
        by_t = linear + (1 - level * level) * (s * (2 * square + 3 * s * cube) - linear)
        pulled = gradient.clone()
        pulled[:, self.scalar] += (by_t + 2 * t * parabola) / self.deviation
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


def hindered(x: Tensor, gradient: Tensor) -> list[int]:
    """The few scalars of draws [n, D] that straight moves carry least far. A bend may free them."""
    information, scalars = _information(slice(None), x, gradient).sort(descending=True)
    return scalars[information > _LEAST_INFORMATION][:_MOST_TRIED].tolist()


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
    after = _information([scalar], *straightened([trial], *unseen))
    is_better = after < (1 - _LEAST_GAIN) * _information([scalar], *unseen)
    return _fitted(scalar, x, gradient, covariance) if is_better else None


def _information(scalars: list[int] | slice, x: Tensor, gradient: Tensor) -> Tensor:
    """The variance of each scalar's score, as the others follow it linearly. At best it is 1."""
    centred = x - x.mean(0)
    standard = centred[:, scalars] / (len(x) * centred[:, scalars].std(0))
    squares = torch.linalg.multi_dot([gradient, centred.T, standard]).square()
    return squares.clamp_max(squares.nanquantile(0.99, 0)).mean(0)


def _fitted(
    scalar: int, x: Tensor, gradient: Tensor, covariance: Callable[[Tensor], Tensor]
) -> Bend:
    """By regression, after a Newton step that holds the scalar has taken out most of the noise."""
    bend = Bend(scalar, x[:, scalar].mean(), x[:, scalar].std(), x.new_zeros(4, x.shape[1]))
    step, along = covariance(gradient), covariance((torch.arange(x.shape[1]) == scalar).to(x)[None])
    centres = x + step - step[:, scalar, None] * along / along[0, scalar]
    t = (x[:, scalar, None] - bend.mean) / bend.deviation
    design = torch.cat([torch.ones_like(t), t, bend.features(x)], 1)
    ridge = x.new_tensor(_RIDGES).diag()
    curves = torch.linalg.solve(design.T @ design + ridge, design.T @ centres)[2:]
    return bend._replace(curves=curves.index_fill(1, torch.tensor(scalar), 0))
