"""Every baseline's calibration, as in the estimators: a factor on the scale, and t tails."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

import torch
from scipy.special import stdtr
from torch import Tensor
from torch.distributions import StudentT

Pair = tuple[Tensor, Tensor]
Predictor = Callable[[Tensor], Pair]
"""From inputs to each draw's means and scales, [draws, rows]."""


class Calibration(NamedTuple):
    nll: float
    factor: float
    freedom: float
    floor: float

    def draws(self, predicted: Pair) -> StudentT:
        loc, scale = (tensor.double() for tensor in predicted)
        scale = ((scale * self.factor).square() + self.floor**2).sqrt()
        return StudentT(self.freedom, loc, scale, validate_args=False)

    def log_likelihood(self, predicted: Pair, y: Tensor) -> float:
        terms = self.draws(predicted).log_prob(y)
        return float(terms.logsumexp(0).mean().nan_to_num(-math.inf)) - math.log(len(terms))

    def coverage(self, predicted: Pair, y: Tensor) -> float:
        draws = self.draws(predicted)
        below = stdtr(self.freedom, ((y - draws.loc) / draws.scale).numpy()).mean(0)
        return float((abs(below - 0.5) <= 0.45).mean())


def calibrated(predicted: Pair, y: Tensor, floor: float) -> Calibration:
    def tried(freedom: float, change: float) -> tuple[Calibration, float]:
        """``change`` is the log factor on the variance's root, which has the estimators' prior."""
        own = Calibration(0, math.exp(change) * math.sqrt(1 - 2 / freedom), freedom, floor)
        prior = (change / (0.25 if change < 0 else 1)) ** 2 / 2
        return own._replace(nll=prior / len(y) - own.log_likelihood(predicted, y)), change

    candidates = []
    for freedom in (3.0, 4.0, 6.0, 10.0, 30.0):
        change = 0.0
        for step in (1.5, 0.5, 0.15, 0.05):
            best, change = min(tried(freedom, change + i * step) for i in range(-2, 3))
        candidates.append(best)
    return min(candidates)


def rounding_noise(y: Tensor) -> float:
    values = y.unique()
    step = float(values.diff().quantile(0.25)) if len(values) <= len(y) / 2 else 0
    return max(step / math.sqrt(12), 1e-3)


class Fitted(NamedTuple):
    """A candidate with its calibration on held-out rows, and how to train it again.

    ``refit`` may go on from what it has seen. ``fresh`` may not, and is affordable ``spare`` times.
    """

    predictor: Predictor
    calibration: Calibration
    refit: Callable[[Pair], Predictor]
    fresh: Callable[[Pair], Predictor]
    spare: int = 4

    @property
    def nll(self) -> float:
        return self.calibration.nll

    def finished(
        self, splits: list[tuple[Pair, Pair]], rows: Pair
    ) -> tuple[Predictor, Calibration]:
        """Trained on all rows, with the mean log scale that it had on the calibrating folds."""
        again, by_fold, growth = self.refit(rows), [], []
        more = min(190 // len(splits[0][1][1]), self.spare)
        for number, (train, held) in enumerate(splits[: 1 + more]):
            own = self.fresh(train) if number else self.predictor
            by_fold.append((*own(held[0]), held[1]))
            before, after = (p(train[0][:1000])[1].clamp_min(1e-6).log() for p in (own, again))
            growth.append(float(after.mean() - before.mean()))
        loc, scale, y = (torch.cat(part, -1) for part in zip(*by_fold, strict=True))
        recalibrated = calibrated((loc, scale), y, self.calibration.floor)
        return again, recalibrated._replace(factor=recalibrated.factor / math.exp(fmean(growth)))


def folds(data: Pair) -> list[tuple[Pair, Pair]]:
    """Rows to train on and to hold out, with each fifth spread evenly over the targets."""
    x, y = data
    order = torch.randperm(len(y))
    order = order[y[order].argsort(stable=True)]
    labels = torch.rand(len(y) // 5 + 1, 5).argsort(1).flatten()[: len(y)]
    pairs = ((order[labels != fold], order[labels == fold]) for fold in range(5))
    pairs = ((kept[torch.randperm(len(kept))], held) for kept, held in pairs)
    return [((x[kept], y[kept]), (x[held], y[held])) for kept, held in pairs]
