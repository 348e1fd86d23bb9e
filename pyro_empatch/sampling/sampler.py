"""Start chains from a guide, and run them until every latent has enough effective draws."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..posterior.joint import LogJoint
from .convergence import Convergence, worst_convergence
from .kernel import Kernel, Transition, Tuning, stacked_stat
from .potential import Position, Potential, recorded_potential
from .start import ChainStart
from .warm_up import USUAL_CHAINS, adapt

_FEWEST_CHAINS, _COSTLY_BYTES = 4, 2**20
_START_SPREADS = (1, 1, 0.3, 0)
"""A chain starts at the first of these draws of the guide at which the model has a density."""
_MOST_SCALARS, _FEWEST_DRAWS, _LEAST_KEPT = 2**26, 32, 4
_USUAL_STEPS = 16
"""Where trajectories are longer than this, the most draws are fewer in proportion."""
MOST_DIVERGENT = 0.002
_RETUNINGS, _CAUTION = 3, 0.6
"""Chains that diverge are tuned again so often, each time with this share fewer rejections."""
_SLOW = 16
"""Chains are slow if they need so many draws for each effective one."""
_GROWTH = (1.1, 1.7)
"""The least and the most by which the draws grow between two checks."""


class Run(NamedTuple):
    """The ``transitions`` that were kept, and their ``convergence``."""

    transitions: Sequence[Transition]
    convergence: Convergence

    @property
    def latents(self) -> Tensor:
        """The unconstrained draws, [chains, draws, D]."""
        return _latents(self.transitions)

    @property
    def coordinates(self) -> Tensor:
        """The same in the coordinates that the chains moved in."""
        return torch.stack([transition.position.y for transition in self.transitions], 1)

    @property
    def stats(self) -> dict[str, Tensor]:
        return {name: stacked_stat(self.transitions, name) for name in self.transitions[0].stats}


def start_chains(
    joint: LogJoint, start: ChainStart, count: int | None
) -> tuple[Potential, Position]:
    """The potential in the start's coordinates, and so many chains at draws of its components."""
    is_cheap = joint.vectorised and joint.bytes_a_point < _COSTLY_BYTES
    count = count or (USUAL_CHAINS if is_cheap else _FEWEST_CHAINS)
    levels, whitening = (torch.arange(count) + 0.5) / count, start.whitening
    components = torch.searchsorted(start.weights.cumsum(0)[:-1], levels.double())
    noises = (torch.randn_like(start.means[components]) * spread for spread in _START_SPREADS)
    starts = [whitening.affine(start.place(components, noise)) for noise in noises]
    potential = recorded_potential(joint, whitening.pooling, torch.stack(starts[:2]))
    position = potential(starts[0])
    for other in starts[1:]:
        position = position.where(position.log_prob.isfinite(), potential(other))
    if not position.log_prob.isfinite().all():
        raise FloatingPointError(
            "The model has no density at the guide's centre. Fit the guide again."
        )
    return potential, position


def draw_until_converged(
    kernel: Kernel,
    tuning: Tuning,
    position: Position,
    ess: int,
    most: int,
    report: Callable[[Convergence], object],
) -> Run:
    """Draw until every scalar has converged, there are ``most`` draws in all, or an interrupt.

    Chains that diverge or mix slowly are tuned again on their draws so far. Those that diverged
    start afresh, since their draws may lack a narrow part of the posterior.
    """
    chains, size = position.y.shape
    most = max(min(most, _MOST_SCALARS // size) // chains, _LEAST_KEPT)
    steps_left, wanted, retunings = _USUAL_STEPS * most, max(ess // chains, _FEWEST_DRAWS), 0
    draws: list[Transition] = []
    divergences = 0
    try:
        while True:
            most = min(most, max(len(draws) + steps_left // tuning.max_steps, _FEWEST_DRAWS))
            may_retune, is_diverging = retunings < _RETUNINGS, False
            while len(draws) < min(wanted, most) and not (may_retune and is_diverging):
                draws.append(latest := kernel(tuning, position))
                position, steps_left = latest.position, steps_left - tuning.max_steps
                divergences += int(latest.stats["diverging"].sum())
                is_diverging = len(
                    draws
                ) >= _FEWEST_DRAWS and divergences > MOST_DIVERGENT * chains * min(wanted, most)
            if may_retune and is_diverging and steps_left > 0:
                target = tuning.target_acceptance
                tuning = replace(tuning, target_acceptance=target + (1 - target) * _CAUTION)
                tuning, position = adapt(kernel, tuning, draws)
                draws, divergences, retunings, steps_left = (
                    [],
                    0,
                    retunings + 1,
                    _USUAL_STEPS * most,
                )
                continue
            report(measured := worst_convergence(_latents(draws), ess))
            done, shortfall = len(draws), measured.shortfall(ess)
            if shortfall <= 1 or done >= most:
                return Run(draws, measured)
            if may_retune and done * shortfall > _SLOW * ess / chains * 2**retunings:
                (tuning, position), retunings = adapt(kernel, tuning, draws), retunings + 1
            wanted = math.ceil(done * min(max(shortfall, _GROWTH[0]), _GROWTH[1]))
    except KeyboardInterrupt:
        if len(draws) < _LEAST_KEPT:
            raise
    return Run(draws, worst_convergence(_latents(draws), ess))


def _latents(transitions: Sequence[Transition]) -> Tensor:
    return torch.stack([transition.position.latents for transition in transitions], 1)
