"""One step of all chains together: a Hamiltonian trajectory, and an independence proposal."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..posterior.whitening import Affine
from .bend import bent, straightened
from .mass_matrix import MassMatrix
from .potential import Position, Potential
from .start import ChainStart

_DIVERGENCE = 1000
"""A trajectory has diverged if its energy rises by so much, as in Stan."""
_LOG_JITTER, _CAUTIOUS_SHARE, _CAUTION = (-0.56, 0.24), 0.1, 4.0
"""The range of a step size's log factor (Neal, 2011), and how often and how far it is cut."""


class Transition(NamedTuple):
    """Where the chains are after a trajectory, and ArviZ's ``sample_stats`` of it."""

    position: Position
    stats: dict[str, Tensor]


def leapfrog(
    potential: Potential, mass_matrix: MassMatrix, start: Position, momentum: Tensor, step: Tensor
) -> Iterator[tuple[Position, Tensor]]:
    """Each point of the trajectories with its energy, without end. ``step`` is [chains, 1].

    The whitened ``momentum`` is followed as a velocity, which takes one product with M⁻¹ a step.
    """
    bends, half, kinetic = mass_matrix.bends, step / 2, momentum.square().sum(1) / 2
    x, grad = straightened(bends, start.y, start.grad)
    velocity, acceleration = mass_matrix.push(momentum), mass_matrix.inverse(grad)
    while True:
        midway = velocity.addcmul(half, acceleration)
        work = grad * (velocity + midway)  # A half step adds its impulse times its mean velocity.
        position = potential(bent(bends, x := x.addcmul(step, midway)))
        _, grad = straightened(bends, position.y, position.grad)
        velocity = midway.addcmul(half, acceleration := mass_matrix.inverse(grad))
        kinetic = kinetic.addcmul(
            work.addcmul_(grad, midway + velocity).sum(1), half[:, 0], value=0.5
        )
        yield position, kinetic - position.log_prob


def hamiltonian(
    potential: Potential,
    mass_matrix: MassMatrix,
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
    for end, energy in itertools.islice(
        leapfrog(potential, mass_matrix, start, momentum, step), length
    ):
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


class IndependenceProposal:
    """Metropolis-Hastings with a draw of the ``start``, by which chains cross between modes.

    Between modes, half of the draws keep the chain's own noise and change only its component. That
    has the same ratio, and leaves in place the latents that the modes have in common.
    """

    def __init__(self, potential: Potential, start: ChainStart) -> None:
        self.potential, self.start, self.affine = potential, start, start.affine
        inverse, zero = torch.linalg.inv(self.affine.factor), torch.zeros_like(self.affine.loc)
        self._undo = Affine(zero, zero + 1, inverse, self.affine.basis)

    def __call__(self, position: Position) -> tuple[Position, Tensor]:
        """Where the chains are afterwards, and which of them have jumped."""
        start, chains = self.start, len(position.y)
        now = self._undo((position.y - self.affine.loc) / self.affine.scale)
        terms, noise = start.log_terms(now), torch.randn_like(now)
        if start.has_modes:
            own = start.noise_of(now)[torch.arange(chains), terms.softmax(1).multinomial(1)[:, 0]]
            noise = noise.where(torch.rand(chains, 1) < 0.5, own)
        end = self.potential(self.affine(u := start.place(start.pick(chains), noise)))
        there, here = start.log_terms(u).logsumexp(1), terms.logsumexp(1)
        accepted = torch.rand_like(here).log() < end.log_prob - there - position.log_prob + here
        return end.where(accepted, position), accepted


@dataclass(frozen=True)
class Tuning:
    """What warm-up adapts. A trajectory has from 1 to ``max_steps`` steps, evenly."""

    mass_matrix: MassMatrix
    step_size: float
    max_steps: int
    target_acceptance: float
    jumps: bool = True


@dataclass(frozen=True)
class Kernel:
    """The transition of all chains. ``on_step`` is called after each."""

    potential: Potential
    proposal: IndependenceProposal
    on_step: Callable[[], object]

    def __call__(
        self,
        tuning: Tuning,
        position: Position,
        length: int | None = None,
        watcher: Callable[[Position], Callable[[Position, Tensor], None]] | None = None,
    ) -> Transition:
        """Any jump, and then a trajectory. ``watcher`` makes its ``watch`` from its start."""
        step = tuning.step_size * _jitter(len(position.y))
        length = length or int(torch.randint(1, tuning.max_steps + 1, ()))
        jumped = torch.zeros(len(position.y), dtype=torch.bool)
        if tuning.jumps:
            position, jumped = self.proposal(position)
        watch = None if watcher is None else watcher(position)
        end, stats = hamiltonian(self.potential, tuning.mass_matrix, position, step, length, watch)
        self.on_step()
        return Transition(end, stats | {"jumped": jumped})


def _jitter(chains: int) -> Tensor:
    """A factor on each chain's step size. A few are much smaller, to get into narrow places."""
    low, high = _LOG_JITTER
    factors = (low + (high - low) * torch.rand(chains, 1, dtype=torch.float64)).exp()
    return torch.where(torch.rand_like(factors) < _CAUTIOUS_SHARE, factors / _CAUTION, factors)


def stacked_stat(transitions: Sequence[Transition], name: str) -> Tensor:
    """One of the transitions' statistics, as [chains, draws]."""
    return torch.stack([transition.stats[name] for transition in transitions], 1)
