"""Adapt the step size, the mass matrix and the trajectories' length, in windows as Stan does."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..posterior.whitening import Affine
from .bend import find_bend, hindered, straightened
from .kernel import Kernel, Transition, Tuning, stacked_stat
from .mass_matrix import MassMatrix, unit_map
from .potential import Position
from .trajectory_length import JumpDistance

USUAL_CHAINS = 16
_WINDOWS = (10, 15, 20)
"""The transitions in each window, for the usual number of chains. Fewer chains get more."""
_FIRST_STEPS, _ACCEPTANCE, _CAUTION = 12, 0.85, 0.45
_LONGEST, _LONGEST_EARLY = 256, 32
_RETUNING_TRANSITIONS, _MEASURED_TRANSITIONS, _MOST_KEPT_TRANSITIONS = 10, 6, 200
_LEAST_JUMP_RATE = 0.15
"""Independence proposals that are accepted less often are dropped, unless they join modes."""

# The log step size follows the acceptance by stochastic approximation (Robbins and Monro, 1951),
# with the gain a / (1 + t / t₀)^κ. The error is in units of the default target's rejection rate.
_GAIN, _GAIN_DELAY, _GAIN_DECAY = 3.0, 3.0, 0.7
_ERROR_RANGE = (-0.4, 0.3)


def first_tuning(whitening: Affine) -> Tuning:
    """The guide's own coordinates, and a step size of D^(−1/4) (Beskos and others, 2013)."""
    size = len(whitening.loc)
    return Tuning(MassMatrix(whitening, unit_map(size)), size**-0.25, _FIRST_STEPS, _ACCEPTANCE)


def next_step_size(step_size: float, acceptance: float, target: float, iteration: int) -> float:
    low, high = _ERROR_RANGE
    error = min(max((acceptance - target) * (1 - _ACCEPTANCE) / (1 - target), low), high)
    return step_size * math.exp(error * _GAIN / (1 + iteration / _GAIN_DELAY) ** _GAIN_DECAY)


def tune_step_size(
    kernel: Kernel, tuning: Tuning, position: Position, count: int
) -> tuple[Tuning, list[Transition]]:
    """So many transitions, between which the step size follows the chains' mean acceptance."""
    transitions = []
    for iteration in range(count):
        transitions.append(latest := kernel(tuning, position))
        position, acceptance = latest.position, float(latest.stats["acceptance_rate"].mean())
        step_size = next_step_size(
            tuning.step_size, acceptance, tuning.target_acceptance, iteration
        )
        tuning = replace(tuning, step_size=step_size)
    return tuning, transitions


def warm_up(kernel: Kernel, tuning: Tuning, position: Position) -> tuple[Tuning, Position]:
    stretch = round((USUAL_CHAINS / min(len(position.y), USUAL_CHAINS)) ** 0.5)
    seen: list[Transition] = []
    for window in _WINDOWS:
        tuning, transitions = tune_step_size(kernel, tuning, position, window * stretch)
        seen = seen[len(seen) // 2 :] + transitions[window // 4 :]
        tuning, position = adapt(kernel, tuning, seen, last=window == _WINDOWS[-1])
    return tuning, position


def adapt(
    kernel: Kernel,
    tuning: Tuning,
    seen: Sequence[Transition],
    *,
    last: bool = True,
    diverged: bool = False,
) -> tuple[Tuning, Position]:
    """Fit the mass matrix to these draws, and ``last`` any bends, the step size and the length.

    If the draws have ``diverged`` and no new bend explains that, it aims at a higher acceptance.
    """
    kept = [t.position for t in seen[:: len(seen) // _MOST_KEPT_TRANSITIONS + 1]]
    y, _, grad, latents = (torch.stack(part, 1).flatten(0, 1) for part in zip(*kept, strict=True))
    guide, position = tuning.mass_matrix.guide, seen[-1].position
    start, jump_rate = kernel.proposal.start, float(stacked_stat(seen, "jumped").double().mean())
    x, grad = straightened(bends := tuning.mass_matrix.bends, y, grad)
    if start.has_modes:
        x = guide(start.within_modes(guide.invert(x)))
    mass_matrix = MassMatrix.fitted(guide, x, grad, bends)
    for scalar in hindered(x, grad) if last and not start.has_modes else ():
        if (bend := find_bend(scalar, x, grad, mass_matrix.inverse)) is not None:
            x, grad = straightened([bend], x, grad)
            mass_matrix = MassMatrix.fitted(guide, x, grad, (*mass_matrix.bends, bend))
    u = guide.invert(x)
    if diverged and len(mass_matrix.bends) == len(bends):
        rejection = (1 - tuning.target_acceptance) * _CAUTION
        tuning = replace(tuning, target_acceptance=1 - rejection)
    jumps = start.has_modes or jump_rate > _LEAST_JUMP_RATE
    tuning = replace(tuning, mass_matrix=mass_matrix, jumps=jumps)
    if last:
        tuning, transitions = tune_step_size(kernel, tuning, position, _RETUNING_TRANSITIONS)
        position = transitions[-1].position
    half_turn = math.pi * max(_widest(mass_matrix.adapted.invert(u - u.mean(0))), 1)
    max_steps = min(math.ceil(half_turn / tuning.step_size), _LONGEST if last else _LONGEST_EARLY)
    if not last:
        return replace(tuning, max_steps=max_steps), position
    distance = JumpDistance(latents, longest := min(2 * max_steps, _LONGEST))
    for _ in range(_MEASURED_TRANSITIONS):
        position = kernel(tuning, position, longest, distance.watcher).position
    tuning = replace(tuning, max_steps=distance.best_length())
    tuning, transitions = tune_step_size(kernel, tuning, position, _RETUNING_TRANSITIONS)
    return tuning, transitions[-1].position


def _widest(draws: Tensor) -> float:
    """The largest deviation of centred draws [n, D], less what chance adds (Marchenko-Pastur)."""
    count, size = draws.shape
    largest = float(torch.svd_lowrank(draws, min(4, size))[1][0]) / count**0.5
    return largest / (1 + (size / count) ** 0.5)
