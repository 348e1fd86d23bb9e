"""The precision λ of the Laplace approximation's prior, from the GGN's eigenvalues."""

import math

from torch import Tensor

from .ggn import GGN

_LOG2_RANGE, _BISECTIONS = (-30.0, 10.0), 12
_LEAST_RESIDUAL_SHARE = 0.1
"""However many parameters are effective, this share of the targets is taken to measure noise."""
_MOST_HALVINGS, _WIDER = 5, 1.05
"""A precision is halved up to so often, while the bands on the data grow by at most this factor."""


def effective_parameters(eigenvalues: Tensor, precision: float) -> float:
    """γ = Σ e / (e + λ): how many directions the data decide, rather than the prior."""
    return float((eigenvalues / (eigenvalues + precision)).sum())


def evidence_precision(eigenvalues: Tensor, weights: int, targets: float = math.inf) -> float:
    """The λ that maximises the marginal likelihood: it solves λ ‖θ‖² = γ (MacKay, 1992).

    In a block's own units, ‖θ‖² counts the ``weights``. Noise that was fitted to so many training
    ``targets`` is too small by the share that γ takes of them.
    """
    eigenvalues, (low, high) = eigenvalues.float(), _LOG2_RANGE
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        precision = 2.0**middle
        gamma = effective_parameters(eigenvalues, precision)
        is_weak = precision * weights * max(1 - gamma / targets, _LEAST_RESIDUAL_SHARE) < gamma
        low, high = (middle, high) if is_weak else (low, middle)
    return precision


def weakened(ggn: GGN, precision: float) -> float:
    """A smaller precision, as far as that is known to leave the bands on the data alone."""

    def width(precision: float) -> float:
        ratios = ggn.leave_one_out(precision)
        return math.nan if ratios is None else float((1 + ratios).sqrt().mean())

    widest = _WIDER * width(precision)
    for _ in range(_MOST_HALVINGS):
        if not width(precision / 2) <= widest:
            break
        precision /= 2
    return precision
