"""Straighten the funnel of latents that are correlated given their scales, as a random walk's are.

In their centred form, such latents' precision is a fixed matrix plus one that a scale multiplies.
The generalised eigenvectors of the two make both diagonal. Along those, the latents' Gaussian given
the scale is therefore known in closed form, and chains move in its standardised coordinates.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._core.distributions import balanced_normals
from ..posterior.gaussian import GaussianFit, ascend, narrow
from ..posterior.hierarchy import pulled_back
from ..posterior.joint import Evaluated, LogJoint
from ..posterior.whitening import MOST_DENSE, Affine
from .scales import Scales, centred_gradient, find_scales

_MOST_ENTRIES, _MOST_OTHERS = 2**23, 64
"""The most numbers in all of a funnel's Hessians, and the most latents besides its children."""
_REACH = 4.0
"""A non-centred scale is followed to about this log factor. Far below, its own form is the best."""
_DIFFERENCE, _FLATTEST, _LARGEST_EXPONENT = 0.1, 1e-4, 50
_ROUNDS, _STEPS, _LAST_STEPS, _DRAWS = 5, 15, 8, 32
_LEAST_GAIN, _SETTLED = 0.5, 0.1
"""Rounds end when they gain so few nats, or when Newton's step has so small a mean square."""


@dataclass(frozen=True)
class Funnel:
    """Maps standard normal children to their Gaussian given the ``scales``, near a ``centre`` [D].

    Along each of the ``axes`` [C, C], the precision is a sum of ``shares`` [1 + J, C], and the
    precision times the mean one of ``pulls`` [1 + J, C]. The first row is fixed, and each other is
    multiplied by its scale's power.
    """

    scales: Scales
    centre: Tensor
    axes: Tensor
    shares: Tensor
    pulls: Tensor
    log_det: Tensor

    def __call__(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The latents [..., D], and log |Jacobian|."""
        (parents, children, gains, powers), like = self.scales, self.axes
        moves = y[..., parents] - self.centre[parents]
        moves = (_REACH * (moves / _REACH).tanh()).where(gains.any(1), moves)
        factors = (moves * powers).clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT).exp().to(like)
        log_gains = moves.to(like) @ gains.to(like)
        precision = self.shares[0] + factors @ self.shares[1:]
        pull, deviation = self.pulls[0] + factors @ self.pulls[1:], precision.rsqrt()
        along = (pull * deviation + y[..., children].to(like)) * deviation
        values = (self.centre[children].to(like) + along @ self.axes) * (-log_gains).exp()
        log_det = deviation.log().sum(-1).double() - moves @ gains.sum(1)
        return y.index_copy(-1, children, values.double()), log_det + self.log_det


def find_funnel(joint: LogJoint, centre: Tensor, gaussian: Affine) -> tuple[Funnel, Affine] | None:
    """A funnel and a Gaussian in its coordinates, from a rough ``gaussian`` round a ``centre``.

    Each round measures the funnel, and moves the centre to where the other latents then fit best.
    """
    if 2 * (len(centre) - _MOST_OTHERS) ** 2 > _MOST_ENTRIES:
        return None
    if (scales := find_scales(joint, centre, gaussian)) is None:
        return None
    others = len(centre) - len(children := scales.children)
    if others > _MOST_OTHERS or (1 + len(scales.parents)) * len(children) ** 2 > _MOST_ENTRIES:
        return None
    axes, deviations = gaussian.conditional_deviations()[children].diag(), gaussian.deviations()
    generator, best, reached = torch.Generator().manual_seed(0), None, -math.inf
    draws = balanced_normals(max(_DRAWS, 2 * others + 8), len(centre), generator)
    for _ in range(_ROUNDS):
        funnel = measured_funnel(joint, scales, centre, axes)
        fit = _fit_of_the_others(joint, funnel, deviations, draws)
        if (gain := fit.elbo - reached) > 0:
            best, reached = (funnel, fit.gaussian), fit.elbo
        moved, deviations = funnel(fit.gaussian.loc)[0], fit.gaussian.deviations()
        is_near = ((moved - centre) / deviations)[scales.parents].abs().max() < 1
        if not gain > _LEAST_GAIN or (is_near and funnel.pulls.sum(0).square().mean() < _SETTLED):
            break
        axes = funnel.axes * (-(moved - centre)[scales.parents] @ scales.gains).exp()
        centre = moved
    if best is None or len(centre) > MOST_DENSE:
        return best
    draws = balanced_normals(max(_DRAWS, 2 * len(centre) + 8), len(centre), generator)
    return best[0], ascend(pulled_back(joint, best[0]), best[1], draws, _LAST_STEPS).gaussian


def measured_funnel(joint: LogJoint, scales: Scales, centre: Tensor, axes: Tensor) -> Funnel:
    """The funnel at a ``centre``, by differences of gradients along rough ``axes`` [C, C].

    No axes make several scales' terms diagonal at once. Those of a weighted sum come near to it.
    """
    parents, children, gains, powers = scales
    points = centre.repeat(1 + len(children), 1)
    points[1:, children] += _DIFFERENCE * axes
    none = torch.zeros_like(centre)
    slopes = [centred_gradient(joint, points, none, none)[:, children]]
    for parent, gain, doubling in zip(parents, gains, math.log(2) / powers, strict=True):
        move, log_gain = none.index_fill(0, parent, doubling), none.index_copy(0, children, gain)
        slopes.append(centred_gradient(joint, points, move, doubling * log_gain)[:, children])
        slopes[-1] -= slopes[0]
    along = torch.stack(slopes) @ axes.T
    hessians = (along[:, :1] - along[:, 1:]) / _DIFFERENCE
    hessians = (hessians + hessians.mT) / 2
    root = _inverse_root(hessians[0])
    terms = root @ hessians[1:] @ root.T
    rotation = torch.linalg.eigh(terms.cumsum(0).sum(0)).eigenvectors
    shares = ((terms @ rotation) * rotation).sum(1).clamp_min(0)
    shares = shares / shares.sum(0).clamp_min(1)
    pulls = along[:, 0] @ (basis := rotation.T @ root).T
    pulls[0] -= pulls[1:].sum(0)
    parts = basis @ axes, torch.cat([(1 - shares.sum(0, keepdim=True)).clamp_min(0), shares]), pulls
    axes, shares, pulls = (part.to(joint.precision) for part in parts)
    return Funnel(scales, centre, axes, shares, pulls, axes.double().slogdet().logabsdet)


def _inverse_root(hessian: Tensor) -> Tensor:
    """R such that R H Rᵀ is I. Curvature of the wrong sign counts by its size."""
    root, failed = torch.linalg.cholesky_ex(hessian)
    if not failed:
        return torch.linalg.solve_triangular(root, torch.eye(len(root)).to(root), upper=False)
    curvatures, axes = torch.linalg.eigh(hessian)
    return (axes * curvatures.abs().clamp_min(_FLATTEST).rsqrt()).T


def _fit_of_the_others(
    joint: LogJoint, funnel: Funnel, deviations: Tensor, draws: Tensor
) -> GaussianFit:
    """The Gaussian in which the children are standard, and the others have their best marginals."""
    target, children = pulled_back(joint, funnel), funnel.scales.children
    loc, scale = funnel.centre.index_fill(0, children, 0), deviations.index_fill(0, children, 1)
    others = torch.ones_like(loc).index_fill(0, children, 0).nonzero()[:, 0]

    def of_the_others(points: Tensor) -> Evaluated:
        evaluated = target(draws.index_copy(1, others, points))
        return evaluated._replace(grad=evaluated.grad[:, others])

    few = balanced_normals(len(draws), len(others), torch.Generator().manual_seed(1))
    fit = ascend(of_the_others, narrow(loc[others], scale[others]), few, _STEPS)
    loc[others], scale[others] = fit.gaussian.loc, fit.gaussian.deviations()
    return replace(fit, gaussian=narrow(loc, scale))
