"""Fit the few numbers of a regressor's noise to held-out rows, for each target apart."""

import math
from collections.abc import Callable

import torch
from scipy.special import stdtr
from torch import Tensor
from torch.distributions import StudentT

from .noise import TableNoise, softened
from .rows import Rows

_NARROWER, _WIDER, _BLENDS = 0.25, 1.0, (0.0, 0.15, 0.45, 0.85)
_PROB, _SLACK, _STRICTNESS = 0.9, 1.5, 5.0


class Calibration:
    """Tunes ``noise`` by the mixture's likelihood. ``outputs`` are [K, rows, outputs].

    A prior keeps the trained variance, firmly from below: on few rows, narrow components that
    happen to hit the targets look good.
    """

    def __init__(self, noise: TableNoise, outputs: Tensor, held: Rows) -> None:
        self.noise, self.outputs, self.ones = noise, outputs, torch.ones_like(noise.unit)
        # However heavy a row is, it is only one error.
        weights = held.weights.clamp_max(held.weights.quantile(0.95))
        self.y, self.shares = held.y.reshape(len(held.y), -1), weights / weights.sum()
        new = outputs[0, :, -1] > 0
        # One row's share of the evidence; on unseen levels, one group's, however large it is.
        self.per_row = self.shares @ self.shares
        self.per_group = self.shares[new].sum() / max(len(held.units[new].unique()), 1)
        self.jitter = torch.rand_like(self.y)

    @torch.no_grad()
    def tune_spreads(self) -> float:
        """Set the factors on the spreads and on unseen levels' variance, and return the NLL."""
        noise, ones = self.noise, self.ones
        noise.temperature, noise.doubt, noise.blend = ones, ones, 0 * ones
        noise.usual = noise.log_spread(self.outputs).mean((0, 1)).exp()
        noise.tail = ones * noise.tails[len(noise.tails) // 2]
        self._tune("temperature", 4.0, self._nll)
        if self.per_group:
            self._tune("doubt", 2.0, self._nll)
        return float(self._choose("blend", _BLENDS).mean())

    @torch.no_grad()
    def tune_all(self) -> None:
        """Choose the tails too. Where no shape fits, give up some likelihood for the coverage."""
        self.tune_spreads()
        self._choose("tail", self.noise.tails)
        if self._miss().any():
            self._tune("temperature", 1.0, lambda: self._nll() + _STRICTNESS * self._miss())

    def _nll(self) -> Tensor:
        each = self.noise.each(self.outputs).log_prob(self.y)
        off = self.noise.temperature.log() + self.noise.log_widening()
        prior = (off / torch.where(off < 0, _NARROWER, _WIDER)) ** 2 * self.per_row
        prior += self.noise.doubt.log() ** 2 * self.per_group
        return self.shares @ softened(math.log(len(each)) - each.logsumexp(0)) + prior / 2

    def _miss(self) -> Tensor:
        """How much further the 90% intervals' coverage is from 90% than chance explains."""
        each, y = self.noise.each(self.outputs), self.y.double()
        if isinstance(each, StudentT):
            below = torch.from_numpy(stdtr(each.df.numpy(), ((y - each.loc) / each.scale).numpy()))
        else:  # A value that has mass takes a random place within it.
            below = each.cdf(y - 1e-12 * (y + 1e-12)).lerp(each.cdf(y), self.jitter.double())
        covered = self.shares @ ((below.mean(0) - 0.5).abs() < _PROB / 2).to(self.shares)
        return (
            (covered - _PROB).abs() - _SLACK * (_PROB * (1 - _PROB) * self.per_row) ** 0.5
        ).relu()

    def _tune(self, name: str, reach: float, loss: Callable[[], Tensor]) -> Tensor:
        """Move a factor's logarithm by up to ``reach``, in halving steps, and return the loss."""
        best, lowest = getattr(self.noise, name), loss()
        while (reach := reach / 2) > 0.015:
            for step in (reach, -reach):
                setattr(self.noise, name, tried := best * math.exp(step))
                value = loss()
                best, lowest = tried.where(value < lowest, best), value.fmin(lowest)
        setattr(self.noise, name, best)
        return lowest

    def _choose(self, name: str, options: tuple[float, ...]) -> Tensor:
        """Set the option that is best at its own best temperature, and return the loss."""
        noise, found = self.noise, []
        for option in options:
            setattr(noise, name, option * self.ones)
            lowest = self._tune("temperature", 0.4, self._nll)
            found.append(torch.stack([lowest, noise.temperature, option * self.ones]))
        tried = torch.stack(found, 1)  # [3, options, targets]
        lowest, noise.temperature, best = tried[:, tried[0].argmin(0), torch.arange(len(lowest))]
        setattr(noise, name, best)
        return lowest
