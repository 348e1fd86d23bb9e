"""From Gaussians at the modes to K components: spread them out, and refine them together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._core.distributions import balanced_normals
from .gaussian import floored
from .joint import Target
from .whitening import Affine

_DIRECTIONS, _SHRINK, _RATE = 5, 0.7, 0.1


@dataclass(frozen=True)
class Approximation:
    """``affine`` of an equal mixture of N(``means[k]``, I)."""

    affine: Affine
    means: Tensor

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """About ``count`` points in its own coordinates: antithetic pairs from each component."""
        pairs = math.ceil(count / 2 / len(self.means))
        noise = torch.randn(pairs, *self.means.shape, generator=generator, dtype=torch.float64)
        return (self.means + torch.cat([noise, -noise])).flatten(0, 1)

    def log_weights(self, u: Tensor, log_prob: Tensor) -> Tensor:
        return floored(log_prob) - log_mixture(u, self.means) + self.affine.log_det()


def least_gaussian(residuals: Tensor) -> Tensor:
    """The directions [D, r] in which the posterior's score differs most from the Gaussian's."""
    tame = residuals / (
        residuals.norm(dim=1, keepdim=True) / residuals.norm(dim=1).quantile(0.99)
    ).clamp_min(1)
    return torch.linalg.eigh(tame.nan_to_num().T @ tame.nan_to_num()).eigenvectors[:, -_DIRECTIONS:]


def shared_scale(modes: Sequence[Affine], shares: Tensor) -> Affine:
    """The Gaussian at the first mode whose precision is the modes' mean, by their ``shares``."""
    lead = modes[0]
    roots = torch.stack([lead.relative_root(mode) for mode in modes])
    precision = torch.einsum("k,kij->ij", shares, torch.linalg.inv(roots @ roots.mT))
    values, axes = torch.linalg.eigh(precision)
    return lead.then(torch.zeros_like(lead.loc), (axes * values.rsqrt()) @ axes.T)


def split_components(
    modes: Sequence[Affine], counts: Sequence[int], directions: Tensor, generator: torch.Generator
) -> Approximation:
    """Components that keep each mode's mean and covariance, as far as one scale allows.

    The scale is narrowed only along ``directions``: K components cannot fill out more than a few.
    """
    eye = torch.eye(len(directions), dtype=torch.float64)
    shared = shared_scale(modes, eye.new_tensor(counts) / sum(counts))
    affine = shared.then(
        torch.zeros_like(shared.loc), eye - (1 - _SHRINK) * directions @ directions.T
    )
    means = []
    for mode, count in zip(modes, counts, strict=True):
        centre, root = affine.invert(mode.loc), affine.relative_root(mode)
        excess, axes = torch.linalg.eigh(root @ root.T - eye)
        rank = max(min(int((excess > 0.01).sum()), count // 2), 1)
        offsets = balanced_normals(count, rank, generator) * excess[-rank:].clamp_min(0).sqrt()
        means += [centre + offsets @ axes[:, -rank:].T, centre.expand(count % 2, -1)]
    return Approximation(affine, torch.cat(means))


def refine(
    target: Target, start: Approximation, steps: int, generator: torch.Generator
) -> Approximation:
    """Adam on the means and the scale, with the path derivative, which vanishes at an exact fit."""
    count, size = start.means.shape
    centre = start.means.mean(0)
    means, shift = (start.means - centre).clone(), torch.zeros_like(centre)
    log_diagonal, lower = torch.zeros_like(centre), centre.new_zeros(size, size)
    rates = [_RATE, _RATE / 3, _RATE / 3, _RATE / 3 / math.sqrt(size)]
    groups = zip((means, shift, log_diagonal, lower), rates, strict=True)
    optimizer = torch.optim.Adam(
        [{"params": [p], "lr": lr} for p, lr in groups], betas=(0.8, 0.95), fused=True
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps + 1):
        scale = lower.tril(-1) + log_diagonal.exp().diag()
        whitened = torch.linalg.solve_triangular(scale.T, means, upper=True, left=False)
        now = Approximation(start.affine.then(centre + shift, scale), whitened)
        if step == steps:
            break
        u = now.draw(128, generator)
        evaluated = target(now.affine(u))
        # ∇(log p − log q) at each draw, first in the current coordinates and then in the start's.
        score = (u @ whitened.T - whitened.square().sum(1) / 2).softmax(1) @ whitened - u
        slope = (now.affine.pull(evaluated.grad) - score) * evaluated.log_prob.isfinite()[:, None]
        length = slope.norm(dim=1, keepdim=True)
        slope = slope / (length / (20 * length.median() + 1e-12)).clamp_min(1)
        slope = torch.linalg.solve_triangular(scale, slope, upper=False, left=False)
        by_component = slope.view(-1, count, size).mean(0)
        outer = slope.T @ (u.view(-1, count, size) - whitened).flatten(0, 1) / len(u)
        means.grad, shift.grad = -by_component, -by_component.mean(0)
        log_diagonal.grad, lower.grad = -outer.diag() * log_diagonal.exp(), -outer.tril(-1)
        optimizer.step()
        schedule.step()
    return now


def log_mixture(u: Tensor, means: Tensor, weights: Tensor | None = None) -> Tensor:
    """log Σ_k p_k N(u; M_k, I) for points [n, D] and means [K, D]. By default p_k = 1/K."""
    log_weights = -math.log(len(means)) if weights is None else weights.log()
    terms = log_weights - torch.cdist(u, means).square() / 2
    return terms.logsumexp(1) - u.shape[1] * math.log(2 * math.pi) / 2
