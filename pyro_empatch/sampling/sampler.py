"""Start chains from a guide, and run them until every latent has enough effective draws."""

import math
from collections.abc import Callable, Sequence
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
_USUAL_STEPS = 40
"""Where trajectories are longer than this, the most draws are fewer in proportion."""
MOST_DIVERGENT, _MOST_DIVERGENT_KEPT = 0.002, 0.003
_RESTARTS, _RETUNINGS = 5, 2
_SLOW = 10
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
    levels = (torch.arange(count) + 0.5) / count
    components = torch.searchsorted(start.weights.cumsum(0)[:-1], levels.double())
    noises = (torch.randn_like(start.means[components]) * spread for spread in _START_SPREADS)
    starts = [start.affine(start.place(components, noise)) for noise in noises]
    potential = recorded_potential(joint, start.transport, torch.stack(starts[:2]))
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
    well over the limit start afresh, since their draws may lack a narrow part of the posterior.
    """
    chains, size = position.y.shape
    most = max(min(most, _MOST_SCALARS // size) // chains, _LEAST_KEPT)
    first = wanted = max(ess // chains, _FEWEST_DRAWS)
    draws: list[Transition] = []
    restarts = retunings = 0
    try:
        while True:
            limit = min(most, max(_USUAL_STEPS * most // tuning.max_steps, _FEWEST_DRAWS))
            while len(draws) < min(wanted, limit):
                draws.append(kernel(tuning, position))
                position = draws[-1].position
            report(measured := worst_convergence(_latents(draws), ess))
            done, shortfall = len(draws), measured.shortfall(ess)
            if restarts < _RESTARTS and done < limit and _diverges(draws, is_last=shortfall <= 1):
                tuning, position = adapt(kernel, tuning, draws, diverged=True)
                if share_diverged(draws) > _MOST_DIVERGENT_KEPT:
                    draws, done = [], 0
                wanted, restarts = max(first, math.ceil(done * _GROWTH[1])), restarts + 1
                continue
            if shortfall <= 1 or done >= limit:
                return Run(draws, measured)
            if done * shortfall > _SLOW * first * 2**retunings and retunings < _RETUNINGS:
                tuning, position = adapt(kernel, tuning, draws)
                retunings += 1
            wanted = math.ceil(done * min(max(shortfall, _GROWTH[0]), _GROWTH[1]))
    except KeyboardInterrupt:
        if len(draws) < _LEAST_KEPT:
            raise
    return Run(draws, worst_convergence(_latents(draws), ess))


def _diverges(draws: Sequence[Transition], *, is_last: bool) -> bool:
    """Whether too many have diverged; and unless this check ``is_last``, more than by chance."""
    error = math.sqrt(MOST_DIVERGENT / (len(draws) * len(draws[0].position.y)))
    return share_diverged(draws) > MOST_DIVERGENT + (0 if is_last else 2 * error)


def share_diverged(draws: Sequence[Transition]) -> float:
    return float(stacked_stat(draws, "diverging").double().mean())


def _latents(transitions: Sequence[Transition]) -> Tensor:
    return torch.stack([transition.position.latents for transition in transitions], 1)
