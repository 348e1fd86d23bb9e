"""One step of all chains together: a Hamiltonian trajectory, and a jump to a draw of the guide."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._family.mixture import log_mixture
from .._family.whitening import Affine
from ..guide.posterior.mixture import Approximation
from .potential import Position, Potential

_DIVERGENCE, _APART = 1000, 3


@dataclass(frozen=True)
class Metric:
    """The coordinates that chains move in: the guide's, and within those an ``adapted`` map."""

    guide: Affine
    adapted: Affine

    def push(self, momentum: Tensor) -> Tensor:
        return self.guide.push(self.adapted.push(momentum))

    def pull(self, gradient: Tensor) -> Tensor:
        return self.adapted.pull(self.guide.pull(gradient))


class Transition(NamedTuple):
    """Where the chains are after a trajectory, and ArviZ's ``sample_stats`` of it."""

    position: Position
    stats: dict[str, Tensor]


def leapfrog(
    potential: Potential, metric: Metric, start: Position, momentum: Tensor, step: Tensor
) -> Iterator[tuple[Position, Tensor]]:
    """Each point of the trajectories with its energy, without end. ``step`` is [chains, 1]."""
    position, force, half = start, metric.pull(start.grad), step / 2
    while True:
        momentum = momentum.addcmul(half, force)
        position = potential(position.y.addcmul(step, metric.push(momentum)))
        force = metric.pull(position.grad)
        momentum = momentum.addcmul(half, force)
        yield position, momentum.square().sum(1) / 2 - position.log_prob


def hamiltonian(
    potential: Potential,
    metric: Metric,
    start: Position,
    step: Tensor,
    length: int,
    watch: Callable[[Position, Tensor], None] | None = None,
) -> Transition:
    """A trajectory of ``length`` steps, and Metropolis's test of its end.

    ``watch`` is shown each point with the chance that it would be accepted.
    """
    momentum = torch.randn_like(start.y)
    before, worst = momentum.square().sum(1) / 2 - start.log_prob, torch.zeros_like(start.log_prob)
    for end, energy in itertools.islice(leapfrog(potential, metric, start, momentum, step), length):
        error = (energy - before).nan_to_num(math.inf)
        worst = worst.maximum(error)
        if watch is not None:
            watch(end, (-error).exp().clamp_max(1))
    chance = (-error).exp().clamp_max(1)
    accepted = torch.rand_like(chance) < chance
    position = end.where(accepted, start)
    stats = {
        "diverging": (worst > _DIVERGENCE) & ~accepted,
        "acceptance_rate": chance,
        "energy": energy.where(accepted, before),
        "lp": position.log_prob,
        "step_size": step[:, 0],
        "n_steps": torch.full_like(chance, length, dtype=torch.long),
    }
    return Transition(position, stats)


class Jumper:
    """Proposes a fresh draw of the guide to each chain. That is how they cross between modes."""

    def __init__(self, potential: Potential, guide: Approximation) -> None:
        self.potential, self.means, self.affine = potential, guide.means, guide.affine
        inverse, zero = torch.linalg.inv(self.affine.factor), torch.zeros_like(self.affine.loc)
        self._undo = Affine(zero, zero + 1, inverse, self.affine.basis)
        self.spans_modes = bool((self.means - self.means.mean(0)).norm(dim=1).max() > _APART)

    def __call__(self, start: Position) -> tuple[Position, Tensor]:
        """Where the chains are afterwards, and which of them have jumped."""
        u = self.means[torch.randint(len(self.means), (len(start.y),))] + torch.randn_like(start.y)
        now = self._undo((start.y - self.affine.loc) / self.affine.scale)
        end, (there, here) = (
            self.potential(self.affine(u)),
            log_mixture(torch.cat([u, now]), self.means).chunk(2),
        )
        accepted = torch.rand_like(here).log() < end.log_prob - there - start.log_prob + here
        return end.where(accepted, start), accepted
