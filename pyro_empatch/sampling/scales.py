"""Find the latents that act as scales of the others, however the model writes its hierarchy.

Take the others in their centred form. A normal prior or likelihood then adds to their gradient a
term that is a power of its scale. So as the log scale moves in even steps, the gradient's changes
are parallel, and their ratio gives the power.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._program.site import unflatten
from ..posterior.joint import LogJoint
from ..posterior.whitening import Affine

_GAINS = (1.0, 0.5, -0.5)
"""The powers in which a deviation, a variance and a precision multiply standardised latents."""
_MOST_CANDIDATES, _MOST_SITES, _LARGEST_SCALE_SITE = 16, 8, 4
_STEP, _MOST_MISFIT, _LEAST_POWER = 0.5, 0.05, 0.25


class Scales(NamedTuple):
    """The places [J] of the log scales t, and those of the ``children`` [C] whose spread they set.

    The children times exp(t ``gains`` [J, C]) are centred. Their precision then has a term for each
    scale, which grows as exp(t ``powers`` [J]).
    """

    parents: Tensor
    children: Tensor
    gains: Tensor
    powers: Tensor


class _Scale(NamedTuple):
    place: int
    gain: Tensor
    power: float


def find_scales(joint: LogJoint, centre: Tensor, gaussian: Affine) -> Scales | None:
    """The scales among the constrained latents, or else among the lone unconstrained ones.

    They are tried at a point that is as far from the ``centre`` as the ``gaussian``'s draws are.
    """
    places = unflatten(torch.arange(len(centre)), joint.shapes)
    free, constrained = (
        [places[k].flatten() for k, site in joint.sites.items() if bool(site.transform) == kind]
        for kind in (False, True)
    )
    groups = sorted((site for site in free if len(site) > 2), key=len, reverse=True)[:_MOST_SITES]
    if not groups:
        return None
    spreads = torch.zeros_like(centre).index_fill(0, children := torch.cat(free), 1)
    point = centre + spreads * gaussian.push(torch.randn_like(centre))
    weights = spreads * gaussian.conditional_deviations()
    small = [site for site in constrained if len(site) <= _LARGEST_SCALE_SITE]
    for sites in (small, [site for site in free if len(site) == 1]):
        candidates = [place for site in sites for place in site.tolist()][:_MOST_CANDIDATES]
        if found := _scales_among(joint, point, candidates, groups, weights):
            parents = torch.tensor([scale.place for scale in found])
            children = children[~torch.isin(children, parents)]
            gains = torch.stack([scale.gain[children] for scale in found])
            return Scales(parents, children, gains, gains.new_tensor([s.power for s in found]))
    return None


def centred_gradient(joint: LogJoint, points: Tensor, moves: Tensor, log_gains: Tensor) -> Tensor:
    """The gradient in the centred latents, which stay put through the log scales' ``moves``."""
    shrinkage = (-log_gains).exp()
    return joint(points * shrinkage + moves).grad * shrinkage


def _scales_among(
    joint: LogJoint,
    point: Tensor,
    candidates: Sequence[int],
    groups: Sequence[Tensor],
    weights: Tensor,
) -> list[_Scale]:
    """Each candidate that is a scale, with the gain on one of the ``groups`` that fits it best."""
    none = torch.zeros_like(point)
    forms = (none.index_fill(0, *pair) for pair in itertools.product(groups, _GAINS))
    gains, steps = torch.stack([none, *forms]), point.new_tensor([-_STEP, _STEP])
    here, found = joint(point[None]).grad, list[_Scale]()
    for place in candidates:
        unit = none.index_fill(0, torch.tensor(place), 1)
        moves = steps.repeat_interleave(len(gains))[:, None]
        moved = centred_gradient(joint, point, moves * unit, moves * gains.repeat(2, 1))
        below, above = ((moved - here) * weights * (1 - unit)).chunk(2)
        ratios = (below * above).sum(1) / below.square().sum(1)
        misfits = (above - ratios[:, None] * below).norm(dim=1) / above.norm(dim=1)
        best = int(misfits.nan_to_num(math.inf).argmin())
        power = float((-ratios[best]).log()) / _STEP
        # Two scales of one site multiply, where the precision's terms would have to add.
        is_taken = any((gains[best] * scale.gain).any() for scale in found)
        if misfits[best] < _MOST_MISFIT and abs(power) > _LEAST_POWER and not is_taken:
            found.append(_Scale(place, gains[best], power))
    return found
