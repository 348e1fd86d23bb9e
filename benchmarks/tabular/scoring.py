"""Every baseline's calibration, which is the estimators': a factor on the scale, and t tails."""

import math
from collections.abc import Callable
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
        loc, scale = (each.double() for each in predicted)
        scale = ((scale * self.factor).square() + self.floor**2).sqrt()
        return StudentT(self.freedom, loc, scale, validate_args=False)

    def log_likelihood(self, predicted: Pair, y: Tensor) -> float:
        terms = self.draws(predicted).log_prob(y)
        return float(terms.logsumexp(0).mean().nan_to_num(-math.inf)) - math.log(len(terms))

    def coverage(self, predicted: Pair, y: Tensor) -> float:
        draws = self.draws(predicted)
        below = stdtr(self.freedom, ((y - draws.loc) / draws.scale).numpy()).mean(0)
        return float((abs(below - 0.5) <= 0.45).mean())


def calibrated(predictor: Predictor, held: Pair, floor: float) -> Calibration:
    predicted, y = predictor(held[0]), held[1]

    def tried(freedom: float, change: float) -> tuple[Calibration, float]:
        """``change`` is the log factor on the variance's root, which has the estimators' prior."""
        own = Calibration(0, math.exp(change) * math.sqrt(1 - 2 / freedom), freedom, floor)
        prior = (change / (0.25 if change < 0 else 1)) ** 2 / 2
        return own._replace(nll=prior / len(y) - own.log_likelihood(predicted, y)), change

    found = []
    for freedom in (3.0, 4.0, 6.0, 10.0, 30.0):
        change = 0.0
        for step in (1.5, 0.5, 0.15, 0.05):
            best, change = min(tried(freedom, change + i * step) for i in range(-2, 3))
        found.append(best)
    return min(found)


def rounding_noise(y: Tensor) -> float:
    values = y.unique()
    step = float(values.diff().quantile(0.25)) if len(values) <= len(y) / 2 else 0
    return max(step / math.sqrt(12), 1e-3)


class Fitted(NamedTuple):
    """A candidate with its calibration on held-out rows, and how to train it again on all rows."""

    predictor: Predictor
    calibration: Calibration
    refit: Callable[[Pair], Predictor]

    @property
    def nll(self) -> float:
        return self.calibration.nll

    def finished(self, train: Pair, rows: Pair) -> tuple[Predictor, Calibration]:
        """Trained again, with the mean log scale that it had before."""
        again, x = self.refit(rows), train[0][:1000]
        before, after = (
            float(p(x)[1].clamp_min(1e-6).log().mean()) for p in (self.predictor, again)
        )
        return again, self.calibration._replace(
            factor=self.calibration.factor * math.exp(before - after)
        )


def hold_out(data: Pair) -> tuple[Pair, Pair]:
    rows = torch.randperm(len(data[1]))
    held, kept = rows[: len(rows) // 5], rows[len(rows) // 5 :]
    return (data[0][kept], data[1][kept]), (data[0][held], data[1][held])
