"""The effects of categories' levels, pooled as in a hierarchical model.

    y = a linear function of the numbers + Σ_c effect_c[level] + N(0, σ² / weight)
    effect_c[level] ~ N(0, τ_c²)

Backfitting finds the effects' posterior means, and MacKay's updates find each τ² and σ². Time and
memory grow with rows plus levels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

_SWEEPS = 6


class Pooled(NamedTuple):
    """One column's levels. The last entry of each array stands for an unseen level."""

    effects: np.ndarray  # [levels + 1, targets]
    trust: np.ndarray  # [levels + 1]: the share of an effect that the level's own rows decide
    variance: np.ndarray  # [targets]: τ²


def pool(
    numbers: np.ndarray, codes: np.ndarray, sizes: Sequence[int], y: np.ndarray, weights: np.ndarray
) -> tuple[list[Pooled], np.ndarray]:
    """Each column's effects on ``y`` [rows, targets], and the residuals.

    A row with no weight has no influence.
    """
    count, shares = np.count_nonzero(weights), weights / weights.sum()
    left, numbers = y - shares @ y, numbers - shares @ numbers
    weighted, ridge = numbers.T * weights, 1 + numbers.shape[1] / 4
    inverse = np.linalg.inv(weighted @ numbers + ridge * np.eye(len(weighted)))
    slopes = np.zeros((len(weighted), y.shape[1]))
    sums = [
        sparse.csc_array((weights, column, np.arange(len(y) + 1)), (size + 1, len(y)))
        for column, size in zip(codes.T, sizes, strict=True)
    ]
    totals, noise = [indicator.sum(1)[:, None] for indicator in sums], shares @ left**2 + 1e-12
    pooled = [Pooled(np.zeros((n + 1, y.shape[1])), np.zeros(n + 1), noise / 4) for n in sizes]
    for _ in range(_SWEEPS):
        change = inverse @ (weighted @ left - ridge * slopes)
        left, slopes = left - numbers @ change, slopes + change
        for column in np.argsort(sizes, kind="stable"):
            (before, _, variance), total = pooled[column], totals[column]
            means = before + sums[column] @ left / np.maximum(total, 1e-300)
            trust = total * variance / (total * variance + noise)
            centre = (trust * means).sum(0) / trust.sum(0)
            effects = trust * (means - centre)
            left -= (effects - before + centre)[codes[:, column]]
            freedom = trust.sum(0) - (trust**2).sum(0) / trust.sum(0)
            variance = (effects**2).sum(0) / np.maximum(freedom, 1e-9) + 1e-9 * noise
            pooled[column] = Pooled(effects, trust.mean(1), variance)
        used = sum(levels.trust.sum() for levels in pooled)
        noise = weights @ left**2 / max(count - used, count / 10) + 1e-12
    return pooled, left


def evidence(codes: np.ndarray, residuals: np.ndarray) -> float:
    """By how many standard errors the levels' mean residuals vary more than by chance."""
    counts, spread = np.bincount(codes), 3 * residuals.std() + 1e-12
    residuals = residuals.clip(-spread, spread)
    means, levels, rows = np.bincount(codes, residuals) / counts, len(counts), len(codes)
    between = counts @ (means - residuals.mean()) ** 2 / (levels - 1)
    within = ((residuals - means[codes]) ** 2).sum() / (rows - levels) + 1e-12
    return (between / within - 1) / (2 / levels + 2 / (rows - levels)) ** 0.5
