"""Find a posterior's separate modes, each as a Gaussian, and weigh them."""

import math

import torch
from torch import Tensor

from .._core.distributions import balanced_normals
from .gaussian import Ascent, GaussianFit, advance, narrow
from .joint import LogJoint
from .whitening import Affine

_MOST_STARTS, _SEARCH_BYTES, _PATIENCE = 16, 2**23, 30
_NEGLIGIBLE = 12
"""A mode whose ELBO is this far below the best one's would get no component."""


def find_modes(
    joint: LogJoint, first: Affine, steps: int, generator: torch.Generator
) -> list[GaussianFit]:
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
    drawn = []
    if count > 2:
        drawn = _far_apart(joint.start, joint.other_starts(), (count - 1) // 2)
    starts = [first, *map(narrow, [*drawn, *others])][:count]
    ascents = [Ascent(start, draws, 1e-2) for start in starts]
    for _ in range(steps):
        advance(joint, [ascent for ascent in ascents if not ascent.done])
        ascents = [ascents[i] for i in distinct([ascent.best for ascent in ascents])]
        lead = ascents[0].best
        if ascents[0].done:  # Drop those that would not come near, at their recent_gain.
            ascents = [
                c
                for c in ascents
                if c.best.elbo + _PATIENCE * c.recent_gain >= lead.elbo - _NEGLIGIBLE
            ]
        if all(ascent.done for ascent in ascents):
            break
    rivals = [
        c.best for c in ascents[1:] if c.best.converged and c.best.elbo > lead.elbo - _NEGLIGIBLE
    ]
    return separate(joint, [lead, *rivals])


def _far_apart(first: Tensor, points: Tensor, count: int) -> list[Tensor]:
    """Up to ``count`` of the points, each as far as can be from those before it."""
    points, chosen = points[points.isfinite().all(1)], [first]
    for _ in range(min(count, len(points))):
        gaps = (points[:, None] - torch.stack(chosen)) / (points - first).abs().mean(0).add(1e-30)
        chosen.append(points[gaps.norm(dim=2).amin(1).argmax()])
    return chosen[1:]


def distinct(fits: list[GaussianFit]) -> list[int]:
    """The positions, best first, of the fits that do not lie in the bulk of a better one."""
    order = sorted(range(len(fits)), key=lambda i: -fits[i].elbo)
    locs = torch.stack([fits[i].gaussian.loc for i in order])
    kept = torch.ones(len(order), dtype=torch.bool)
    for rank, i in enumerate(order[:-1]):
        if kept[rank] and math.isfinite(fits[i].elbo):
            distance = fits[i].gaussian.invert(locs[rank + 1 :]).square().sum(1)
            kept[rank + 1 :] &= distance > 2 + locs.shape[1] / 4
    return [i for i, keep in zip(order, kept, strict=True) if keep]


def separate(joint: LogJoint, fits: list[GaussianFit]) -> list[GaussianFit]:
    """The distinct fits that a valley divides from each better one. Others share its ridge."""
    kept: list[GaussianFit] = []
    along = torch.linspace(0, 1, 9, dtype=torch.float64)[:, None]

    def divided(first: GaussianFit, second: GaussianFit) -> bool:
        path = joint(first.gaussian.loc.lerp(second.gaussian.loc, along), grad=False).log_prob
        return bool(path.min() < path[[0, -1]].min() - 0.5)

    for i in distinct(fits):
        if all(divided(better, fits[i]) for better in kept):
            kept.append(fits[i])
    return kept


def masses(joint: LogJoint, modes: list[Affine], generator: torch.Generator) -> Tensor:
    """Each mode's share of the posterior, by importance sampling from all of them together."""
    draws = balanced_normals(512, len(joint.start), generator)
    points = torch.cat([mode(draws) for mode in modes])
    log_q = torch.stack(
        [-mode.invert(points).square().sum(1) / 2 - mode.log_det() for mode in modes]
    )
    log_weights = joint(points, grad=False).log_prob - log_q.logsumexp(0)
    shares = log_q.softmax(0) @ log_weights.softmax(0)
    return shares / shares.sum()
