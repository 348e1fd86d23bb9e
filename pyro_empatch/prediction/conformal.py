"""Sets and intervals whose coverage is guaranteed, by split conformal prediction."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.prediction import ClassPrediction, Prediction, levels_of
from .._core.tensors import Data


def conformal_quantile(scores: Tensor, level: float) -> Tensor:
    """Each column's ⌈(n + 1)·level⌉-th smallest of its n scores, which a new one is at most with
    probability ``level`` or more. NaN is no score."""
    counts = (~scores.isnan()).sum(0).cpu()
    ranks = ((counts + 1).double() * level - 1e-9).ceil().long()
    if (ranks > counts).any():
        raise ValueError(
            f"A coverage of {level:g} needs at least {math.ceil(level / (1 - level) - 1e-9)} "
            f"held-out targets for each output, and {int(counts.min())} are too few."
        )
    return scores.sort(0).values.gather(0, ranks.to(scores.device)[None] - 1)[0]


class Conformal:
    """Learns how far off a fit can be, from its ``prediction`` for held-out rows.

    If new rows are exchangeable with those, a set or interval holds its target with at least the
    probability asked for, on average over both. That holds for each output apart: each entry of the
    last dimension of a regression's targets, or of several binary labels. Pixels and tokens are
    pooled, and within one row they are seldom exchangeable, so there it is approximate.
    """

    def __init__(self, prediction: Prediction, y: Data) -> None:
        targets = prediction.read(y)
        if targets.soft or targets.weights is not None:
            raise ValueError("Conformal needs one label or value for each target, and no weights.")
        self._classes = isinstance(prediction, ClassPrediction)
        if isinstance(prediction, ClassPrediction):
            scores, apart = -prediction.log_prob(y), prediction.is_binary
        else:
            scores, apart = (targets.values - prediction.mean).abs() / _width(prediction), True
        if targets.seen is not None:
            scores = scores.where(targets.seen, torch.nan)
        self._outputs = scores.shape[-1:] if apart and scores.dim() > 1 else torch.Size()
        self._scores = scores.reshape(-1, *self._outputs)

    def sets(self, prediction: Prediction, prob: float | Sequence[float] = 0.9) -> Tensor:
        """Whether each class is in the set, with the classes last and several levels first."""
        if not (self._classes and isinstance(prediction, ClassPrediction)):
            raise TypeError("Sets are for classes. For a regression, use interval.")
        found = [-prediction.log_probs <= limit[..., None] for limit in self._limits(prob)]
        return torch.stack(found) if levels_of(prob)[1] else found[0]

    def interval(
        self, prediction: Prediction, prob: float | Sequence[float] = 0.9
    ) -> tuple[Tensor, Tensor]:
        """The mean, give or take a multiple of the predictive standard deviation."""
        if self._classes or isinstance(prediction, ClassPrediction):
            raise TypeError("Intervals are for a regression. For classes, use sets.")
        reach = torch.stack([limit * _width(prediction) for limit in self._limits(prob)])
        reach = reach if levels_of(prob)[1] else reach[0]
        return prediction.mean - reach, prediction.mean + reach

    def _limits(self, prob: float | Sequence[float]) -> list[Tensor]:
        return [conformal_quantile(self._scores, level) for level in levels_of(prob)[0]]


def _width(prediction: Prediction) -> Tensor:
    return prediction.uncertainty.sqrt().clamp_min(1e-12)
