"""Importance weights of a posterior guide's draws: how far it is from the posterior."""

import math
from dataclasses import dataclass

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from .joint import LogJoint

_MOST_SCALARS, _FEWEST_DRAWS = 2**24, 200


@dataclass(frozen=True)
class Importance:
    """Unconstrained ``points`` [n, D] with Pareto-smoothed ``weights`` that sum to 1.

    ``impossible`` is the share of them at which the model has no density. ``log_weights`` are
    log p − log q, unsmoothed.
    """

    points: Tensor
    weights: Tensor
    log_weights: Tensor
    pareto_k: float
    impossible: float

    @property
    def relative_ess(self) -> float:
        return float(1 / self.weights.square().sum() / len(self.weights))


def affordable_draws(joint: LogJoint, count: int) -> int:
    """``count``, or fewer for a model with many latents."""
    return max(min(count, _MOST_SCALARS // len(joint.start)), _FEWEST_DRAWS)


def importance(joint: LogJoint, points: Tensor, log_q: Tensor) -> Importance:
    """Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024)."""
    log_weights = joint(points, grad=False).log_prob - log_q
    possible = log_weights.isfinite()
    if not possible.any():
        return Importance(
            points, torch.full_like(log_q, 1 / len(log_q)), log_weights, math.inf, 1.0
        )
    weights, order = (log_weights - log_weights.max()).exp().sort()
    tail = int(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    excess, k = weights[-tail:] - weights[-tail - 1], 0.0
    if excess[tail // 4] > 0:
        k, sigma = fit_generalized_pareto(excess)
        levels = (torch.arange(tail) + 0.5) / tail
        smooth = weights[-tail - 1] + sigma * torch.expm1(-k * torch.log1p(-levels.double())) / k
        weights[-tail:] = smooth.clamp_max(1) if smooth.isfinite().all() else weights[-tail:]
    elif weights[-tail] < 0.5:  # All but a few weights have underflowed.
        k = math.inf
    impossible = float(1 - possible.double().mean())
    return Importance(
        points[order], weights / weights.sum(), log_weights[order], float(k), impossible
    )
