"""From one Gaussian to K components: find separate modes, and spread components over them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._family.mixture import log_mixture
from ..._family.whitening import Affine, balanced_normals
from ..._program.joint import LogJoint, Target
from .gaussian import Climb, Fitted, advance, floored, narrow

_MOST_STARTS, _SEARCH_BYTES, _PATIENCE = 16, 2**23, 30
_NEGLIGIBLE = 12
"""A mode whose ELBO is this far below the best one's would get no component."""
_DIRECTIONS, _SHRINK, _RATE = 5, 0.7, 0.1


def find_modes(
    joint: LogJoint, first: Affine, steps: int, generator: torch.Generator
) -> list[Fitted]:
    """Rough Gaussians at distinct modes, best first, from as many starts as are cheap.

    Half of the further starts come from the prior, and half from within 2 of the first.
    """
    size = len(joint.start)
    draws = balanced_normals(2 * size + 8, size, generator)
    count = min(
        max(_SEARCH_BYTES // (len(draws) * joint.bytes_a_point), 4 if size <= 32 else 1),
        _MOST_STARTS,
    )
    near = 4 * torch.rand(_MOST_STARTS // 2, size, generator=generator, dtype=torch.float64) - 2
    others = [joint.start + sign * offset for offset in near for sign in (1, -1)]
    drawn = _far_apart(joint.start, joint.other_starts(), (count - 1) // 2) if count > 2 else []
    starts = [first, *map(narrow, [*drawn, *others])][:count]
    climbs = [Climb(start, draws, 1e-2) for start in starts]
    for _ in range(steps):
        advance(joint, [climb for climb in climbs if not climb.done])
        climbs = [climbs[i] for i in distinct([climb.best for climb in climbs])]
        lead = climbs[0].best
        if climbs[0].done:  # Drop those that would not come near, at their pace.
            climbs = [
                c for c in climbs if c.best.elbo + _PATIENCE * c.pace >= lead.elbo - _NEGLIGIBLE
            ]
        if all(climb.done for climb in climbs):
            break
    rivals = [
        c.best for c in climbs[1:] if c.best.converged and c.best.elbo > lead.elbo - _NEGLIGIBLE
    ]
    return separate(joint, [lead, *rivals])


def _far_apart(first: Tensor, points: Tensor, count: int) -> list[Tensor]:
    """Up to ``count`` of the points, each as far as can be from those before it."""
    points, chosen = points[points.isfinite().all(1)], [first]
    for _ in range(min(count, len(points))):
        gaps = (points[:, None] - torch.stack(chosen)) / (points - first).abs().mean(0).add(1e-30)
        chosen.append(points[gaps.norm(dim=2).amin(1).argmax()])
    return chosen[1:]


def distinct(fits: list[Fitted]) -> list[int]:
    """The positions, best first, of the fits that do not lie in the bulk of a better one."""
    order = sorted(range(len(fits)), key=lambda i: -fits[i].elbo)
    locs = torch.stack([fits[i].gaussian.loc for i in order])
    kept = torch.ones(len(order), dtype=torch.bool)
    for rank, i in enumerate(order[:-1]):
        if kept[rank] and math.isfinite(fits[i].elbo):
            distance = fits[i].gaussian.invert(locs[rank + 1 :]).square().sum(1)
            kept[rank + 1 :] &= distance > 2 + locs.shape[1] / 4
    return [i for i, keep in zip(order, kept, strict=True) if keep]


def separate(joint: LogJoint, fits: list[Fitted]) -> list[Fitted]:
    """The distinct fits that a valley divides from each better one. Others share its ridge."""
    kept: list[Fitted] = []
    along = torch.linspace(0, 1, 9, dtype=torch.float64)[:, None]

    def divided(first: Fitted, second: Fitted) -> bool:
        path = joint(first.gaussian.loc.lerp(second.gaussian.loc, along), grad=False).log_prob
        return bool(path.min() < path[[0, -1]].min() - 0.5)

    for i in distinct(fits):
        kept += [fits[i]] * all(divided(better, fits[i]) for better in kept)
    return kept


def masses(joint: LogJoint, modes: list[Affine], generator: torch.Generator) -> Tensor:
    """Each mode's share of the posterior, by importance sampling from all of them together."""
    draws = balanced_normals(512, len(joint.start), generator)
    points = torch.cat([mode(draws) for mode in modes])
    each = torch.stack(
        [-mode.invert(points).square().sum(1) / 2 - mode.log_det() for mode in modes]
    )
    log_weights = joint(points, grad=False).log_prob - each.logsumexp(0)
    shares = each.softmax(0) @ log_weights.softmax(0)
    return shares / shares.sum()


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


def split_components(
    modes: Sequence[Affine], counts: Sequence[int], directions: Tensor, generator: torch.Generator
) -> Approximation:
    """Components that keep each mode's mean and covariance, as far as one scale allows.

    The scale is narrowed only along ``directions``: K components cannot fill out more than a few.
    """
    lead, eye = modes[0], torch.eye(len(directions), dtype=torch.float64)
    roots = [(lead.invert(mode(eye)) - lead.invert(mode.loc)).T for mode in modes]
    precision = sum(
        torch.linalg.inv(r @ r.T) * n for r, n in zip(roots, counts, strict=True)
    ) / sum(counts)
    narrowing = eye - (1 - _SHRINK) * directions @ directions.T
    values, axes = torch.linalg.eigh(precision)
    affine = lead.then(torch.zeros_like(lead.loc), (axes * values.rsqrt()) @ axes.T @ narrowing)
    means = []
    for mode, count in zip(modes, counts, strict=True):
        centre = affine.invert(mode.loc)
        root = (affine.invert(mode(eye)) - centre).T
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
        found = target(now.affine(u))
        # ∇(log p − log q) at each draw, first in the current coordinates and then in the start's.
        score = (u @ whitened.T - whitened.square().sum(1) / 2).softmax(1) @ whitened - u
        slope = (now.affine.pull(found.grad) - score) * found.log_prob.isfinite()[:, None]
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
