"""Choose between the guide's coordinates and a funnel's, for chains to move in."""

import itertools
import math

import torch
from torch import Tensor

from ..posterior.gaussian import floored
from ..posterior.hierarchy import pulled_back
from ..posterior.joint import LogJoint
from ..posterior.solve import Solution
from .funnel import find_funnel
from .start import ChainStart

_TRIALS, _TAIL_TRIALS = 256, 16
_LEAST_GAIN, _COSTLY_SIZE = 0.1, 500
"""A funnel has to gain so many nats. Its cost grows as the square of the latents, and so many have
to gain one more."""
_TAIL = 4.0
"""A scale's tails are tried at so many deviations."""


def chain_start(joint: LogJoint, solution: Solution) -> ChainStart:
    """The ``solution`` as a start; or a Gaussian in a funnel's coordinates, if that is better.

    It must have the higher ELBO. That says little of the scales' tails, where chains get stuck, so
    it must gain another nat for each factor of e by which it makes the density stiffer there.
    """
    own = ChainStart.of(solution)
    if own.has_modes:
        return own
    centre = own.latents_at(own.means.mean(0))[0]
    log_weights = _log_weights(joint, own, noise := torch.randn(_TRIALS, len(centre)).to(centre))
    needed = _LEAST_GAIN + (len(centre) / _COSTLY_SIZE) ** 2
    # What any fit could gain is about half of the log weights' variance.
    if log_weights.var() < needed or (found := find_funnel(joint, centre, own.affine)) is None:
        return own
    funnel, gaussian = found
    rival = ChainStart(gaussian, funnel, torch.zeros_like(noise[:1]), noise.new_ones(1), own.modes)
    spare = float((_log_weights(joint, rival, noise) - log_weights).mean()) - needed
    if not spare > 0:
        return own
    for scale, side in itertools.product(funnel.scales.parents.tolist(), (-_TAIL, _TAIL)):
        value = gaussian.loc[scale] + side * gaussian.deviations()[scale]
        before, after = (_stiffness(joint, start, scale, value, noise) for start in (own, rival))
        if math.log(max(after, 1)) > math.log(max(before, 1)) + spare:
            return own
    return rival


def _log_weights(joint: LogJoint, start: ChainStart, noise: Tensor) -> Tensor:
    z, log_det = start.latents_at(u := start.place(start.pick(len(noise)), noise))
    log_q = start.log_terms(u).logsumexp(1) - log_det
    return floored(joint(z, grad=False).log_prob - log_q)


def _stiffness(
    joint: LogJoint, start: ChainStart, scalar: int, value: Tensor, noise: Tensor
) -> float:
    """The whitened gradient's mean square where one ``scalar`` has this value. At best it is 1."""
    affine, u = start.affine, start.place(start.pick(_TAIL_TRIALS), noise[:_TAIL_TRIALS])
    row = affine.pull((torch.arange(u.shape[1]) == scalar).to(u))
    along = row / row.square().sum()
    u = u + (value - affine(u)[:, scalar, None]) * along
    evaluated = pulled_back(joint, start.transport)(affine(u))
    slopes = affine.pull(evaluated.grad)
    squares = (slopes - (slopes @ row)[:, None] * along).square().mean(1)
    return float(squares.where(evaluated.log_prob.isfinite(), math.inf).median())
