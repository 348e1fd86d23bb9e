"""Sequential Monte Carlo from a broad Gaussian to the posterior (Del Moral and others, 2006).

Its particles reach modes that no ascent starts near, and its evidence counts all that they reach.
Both are too rough to be the answer.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.targets import leading
from .joint import LogJoint

_KEPT_ESS, _MOST_STAGES = 0.6, 60
"""Each rise of the inverse temperature β keeps this share of the effective size."""
_LEAPFROG_STEPS, _ACCEPTANCE, _LOG_JITTER = 4, 0.6, 1.5
_FEWEST_PRIOR_DRAWS, _WIDENING, _PLAIN_SCALE = 8, 1.3, 2.0
_MOST_PARTICLES, _FEWEST_PARTICLES, _FEWEST_QUICK, _PARTICLE_BYTES = 1024, 256, 64, 2**23
_QUICK_SAVING = 6


class Broad(NamedTuple):
    """The diagonal Gaussian that the particles start from."""

    loc: Tensor
    scale: Tensor

    @classmethod
    def around(cls, prior_draws: Tensor, start: Tensor) -> "Broad":
        """One that is a little wider than the prior; or round ``start``, if that has no draws."""
        prior_draws = prior_draws[prior_draws.isfinite().all(1)]
        if len(prior_draws) < _FEWEST_PRIOR_DRAWS:
            return cls(start, torch.full_like(start, _PLAIN_SCALE))
        one_deviation = start.new_tensor([0.16, 0.5, 0.84])
        low, median, high = prior_draws.quantile(one_deviation, 0)
        return cls(median, (_WIDENING * (high - low) / 2).where(high > low, _PLAIN_SCALE))


class Particles(NamedTuple):
    """Rough draws [n, D], the ``widths`` [D] of the modes that they lie in, and their evidence."""

    points: Tensor
    widths: Tensor
    log_evidence: float


class _State(NamedTuple):
    """Standardised ``points``, with log(posterior / broad Gaussian) and its gradient there."""

    points: Tensor
    log_ratio: Tensor
    ratio_grad: Tensor

    def log_prob(self, beta: float) -> Tensor:
        return beta * self.log_ratio - self.points.square().sum(1) / 2

    def grad(self, beta: float) -> Tensor:
        return beta * self.ratio_grad - self.points

    def widths(self, beta: float) -> Tensor:
        """One over the root mean square gradient: the modes' own width, and not their distance."""
        squares = self.grad(beta).square()
        return squares.minimum(squares.quantile(0.95, 0)).mean(0).clamp_min(1e-2).rsqrt()


def temper(
    joint: LogJoint, broad: Broad, generator: torch.Generator, *, thorough: bool = True
) -> Particles | None:
    """Particles that have followed broad^(1 − β) × posterior^β from β = 0 to 1.

    A costly model gets fewer, and fewer still unless the run is ``thorough``. There are none if the
    model has no density where they start.
    """
    constant = broad.scale.log().sum() + len(broad.loc) * math.log(2 * math.pi) / 2

    def state_at(points: Tensor) -> _State:
        evaluated = joint(broad.loc + broad.scale * points)
        log_ratio = evaluated.log_prob + points.square().sum(1) / 2 + constant
        return _State(
            points,
            log_ratio.nan_to_num(-math.inf, -math.inf, -math.inf),
            evaluated.grad * broad.scale + points,
        )

    affordable = max(_PARTICLE_BYTES // joint.bytes_a_point, _FEWEST_PARTICLES)
    count = min(affordable // (1 if thorough else _QUICK_SAVING), _MOST_PARTICLES)
    count = max(count, _FEWEST_QUICK) if joint.vectorised else _FEWEST_QUICK
    state = state_at(torch.randn(count, len(broad.loc), generator=generator, dtype=torch.float64))
    if not state.log_ratio.isfinite().any():
        return None
    beta, log_evidence, step = 0.0, 0.0, len(broad.loc) ** -0.25
    for stage in range(1, _MOST_STAGES + 1):
        rise = 1 - beta if stage == _MOST_STAGES else _next_rise(state.log_ratio, 1 - beta)
        log_weights, is_last = rise * state.log_ratio, rise == 1 - beta
        beta, log_evidence = (
            beta + rise,
            log_evidence + float(log_weights.logsumexp(0)) - math.log(count),
        )
        survivors = _resample(log_weights.softmax(0), generator)
        state = _State(*(part[survivors] for part in state))
        state, acceptance = _move(state_at, state, beta, step, generator)
        step *= math.exp(acceptance - _ACCEPTANCE)
        if is_last:
            break
    points = broad.loc + broad.scale * state.points
    return Particles(points, broad.scale * state.widths(1), log_evidence)


def _next_rise(log_ratio: Tensor, most: float) -> float:
    """The largest rise of β, on a fine logarithmic grid, that keeps enough effective particles."""
    log_ratio = log_ratio[log_ratio.isfinite()]
    gaps = log_ratio.max() - log_ratio
    least = min(0.01 / float(gaps.quantile(0.9).clamp_min(1e-300)), most)
    rises = most * torch.logspace(math.log10(least / most), 0, 96, dtype=gaps.dtype)
    kept = 1 / (-rises[:, None] * gaps).softmax(1).square().sum(1) / len(gaps)
    return float(rises[max(int((kept >= _KEPT_ESS).sum()) - 1, 0)])


def _resample(weights: Tensor, generator: torch.Generator) -> Tensor:
    """Systematic resampling, which loses the fewest modes."""
    offset = torch.rand((), generator=generator, dtype=weights.dtype)
    levels = (torch.arange(len(weights)) + offset) / len(weights)
    return torch.searchsorted(weights.cumsum(0)[:-1], levels, right=True)


def _move(
    state_at: Callable[[Tensor], _State],
    start: _State,
    beta: float,
    step: float,
    generator: torch.Generator,
) -> tuple[_State, float]:
    """The particles after one Hamiltonian trajectory each, and the share that have moved."""
    momentum = torch.randn(start.points.shape, generator=generator, dtype=torch.float64)
    jitter, threshold = torch.rand(2, len(momentum), generator=generator, dtype=torch.float64)
    steps = step * start.widths(beta) * (_LOG_JITTER * (jitter[:, None] - 0.5)).exp()
    end, energy = start, momentum.square().sum(1) / 2 - start.log_prob(beta)
    for _ in range(_LEAPFROG_STEPS):
        momentum = momentum + steps / 2 * end.grad(beta)
        end = state_at(end.points + steps * momentum)
        momentum = momentum + steps / 2 * end.grad(beta)
    moved = threshold.log() < energy + end.log_prob(beta) - momentum.square().sum(1) / 2
    parts = (new.where(leading(moved, new), old) for new, old in zip(end, start, strict=True))
    return _State(*parts), float(moved.double().mean())
