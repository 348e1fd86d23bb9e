"""The Bayesian model average: weighted draws in, a ``Prediction`` out."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Distribution

from .._core.distributions import class_log_probs, entropy
from .._core.frames import Columns
from .._core.targets import leading, padded
from .densities import DensityMixture, pack_together
from .result import ClassPrediction, DensityPrediction, Prediction

_FOLDED, _PACKED = 2**16, 32


def class_sums(weights: Tensor, log_probs: Tensor) -> tuple[Tensor, Tensor]:
    """log Σ w·p and Σ w·entropy, over the draws that are first in ``log_probs``."""
    weights = leading(weights.to(log_probs), log_probs)
    return (log_probs + weights.log()).logsumexp(0), (weights[..., 0] * entropy(log_probs)).sum(0)


class Averager:
    """Makes one batch's prediction from each draw's weight and distribution.

    Class probabilities are folded into running sums as soon as they take much room.
    """

    def __init__(self, class_dim: int, *, keep_draws: bool = False) -> None:
        self._class_dim: int | None = class_dim
        self._keeps = keep_draws
        self._weights: list[float] = []
        self._densities: list[Distribution] = []
        self._waiting: list[Tensor] = []
        self._kept: list[Tensor] = []
        self._sums: tuple[Tensor, Tensor] | None = None

    def add(self, weight: float, distribution: Distribution) -> None:
        self._weights.append(weight)
        if (log_probs := class_log_probs(distribution)) is None:
            self._densities.append(distribution)
            if len(self._densities) % _PACKED == 0:
                pack_together(self._densities[-_PACKED:])
            return
        self._waiting.append(log_probs)
        self._class_dim = None if isinstance(distribution, Bernoulli) else self._class_dim
        if len(self._waiting) * log_probs.numel() > _FOLDED:
            self._fold()

    def _fold(self) -> None:
        stacked = torch.stack(self._waiting)
        total, noise = class_sums(stacked.new_tensor(self._weights[-len(stacked) :]), stacked)
        if self._keeps:
            self._kept.append(stacked.exp())
        if self._sums is not None:
            total, noise = self._sums[0].logaddexp(total), self._sums[1] + noise
        self._sums, self._waiting = (total, noise), []

    def prediction(self, unfamiliarity: Tensor | None = None) -> Prediction:
        """The average, with the rows' ``unfamiliarity``."""
        averaged = self._average()
        averaged._unfamiliarity = unfamiliarity
        return averaged

    def _average(self) -> Prediction:
        if self._waiting:
            self._fold()
        weights = torch.tensor(self._weights, dtype=torch.float64, device="cpu")
        if self._sums is None:
            return DensityPrediction([DensityMixture(self._densities, weights)])
        draws = torch.cat(self._kept) if self._kept else None
        return ClassPrediction(*self._sums, weights, draws, self._class_dim)


def bytes_kept(distribution: Distribution, draws: int, keep_draws: bool) -> int:
    """About the most memory that a prediction takes, for so many draws like this one."""
    log_probs = class_log_probs(distribution)
    if log_probs is None:
        return draws * (2048 + 40 * (distribution.batch_shape + distribution.event_shape).numel())
    return log_probs.nbytes * (4 + 2 * draws if keep_draws else 4)


def concatenate(
    parts: Sequence[Prediction],
    caveat: str | None,
    columns: Columns,
    ignore: int | None,
    axis_of: Callable[[torch.Size], int | None],
) -> Prediction:
    """One prediction for all the batches, whose intervals warn with ``caveat``."""
    whole = _joined(parts)
    scored = [part._unfamiliarity for part in parts if part._unfamiliarity is not None]
    if len(scored) == len(parts):
        whole._unfamiliarity = torch.cat(scored)
    whole._caveat, whole._columns, whole._ignore = caveat, columns, ignore
    if not isinstance(whole, ClassPrediction) or whole.is_binary:
        whole.output_axis = axis_of(whole.mean.shape)
    return whole


def _joined(parts: Sequence[Prediction]) -> Prediction:
    if len(parts) == 1:
        return parts[0]
    classes = [part for part in parts if isinstance(part, ClassPrediction)]
    if not classes:
        mixtures = (part._mixtures for part in parts if isinstance(part, DensityPrediction))
        return DensityPrediction(
            [mixture for batch_mixtures in mixtures for mixture in batch_mixtures]
        )
    draws = [part._draws for part in classes if part._draws is not None]
    return ClassPrediction(
        padded([part.log_probs for part in classes]),
        padded([part.noise for part in classes]),
        classes[0]._weights,
        padded(draws, 1) if draws else None,
        classes[0]._class_dim,
    )
