"""Fit the few numbers of a regressor's noise to held-out rows, for each target apart."""

import math

import numpy as np
import torch
from scipy.special import ndtri, stdtr, stdtrit
from torch import Tensor
from torch.distributions import StudentT

from ..network.layers import module_mode
from ..prediction.temperature import minimise, minimise_tabulated
from .noise import TableNoise, softened
from .rows import Rows

_NARROWER, _WIDER = 0.25, 1.0
"""The prior's standard deviation for a log factor on the noise, below and above zero."""
_BLENDS = (0.0, 0.15, 0.45, 0.85)
_TEMPERATURE_REACH, _UNSEEN_REACH, _RETUNING_REACH = 4.0, 2.0, 0.4
"""How far a log factor may move: at first, for unseen levels, and for each option that is tried."""
_HORIZON_REACH = 8.0
_SHARE_OF_AN_ORIGIN = 0.6
"""The degrees of freedom that an origin is worth, since their horizons overlap."""
_PROB, _SLACK, _STRICTNESS = 0.9, 1.5, 5.0
"""A coverage may miss by so many standard errors. Beyond that, a miss of 1 costs so many nats."""
_COVERAGE_GRID = np.sinh(np.linspace(-2.0, 2.0, 17)) / math.sinh(2.0)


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
        new, self.is_forecast = noise.on_new_levels(outputs[0]), bool(outputs[0, :, -1].any())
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
        if self.is_forecast:
            noise.walk = noise.drift = noise.usual.square() / 2
            self._tune(_HORIZON_REACH, "temperature", "walk", "drift")
        else:
            self._tune(_TEMPERATURE_REACH, "temperature")
        if self.per_group:
            self._tune(_UNSEEN_REACH, "doubt")
        return float(self._choose("blend", _BLENDS).mean())

    @torch.no_grad()
    def tune_all(self) -> None:
        """Choose the tails too. Where no shape fits, give up some likelihood for the coverage."""
        self.tune_spreads()
        self._choose("tail", self.noise.tails)
        if not (misses := self._miss() > 0).any():
            return
        noise, temperature, losses = self.noise, self.noise.temperature, []
        for log_factor in _COVERAGE_GRID:  # A coverage has no gradient.
            noise.temperature = temperature * math.exp(log_factor)
            losses.append(self._nll() + _STRICTNESS * self._miss())
        by_target = torch.stack(losses, 1).double().numpy()
        best = [minimise_tabulated(_COVERAGE_GRID, losses)[0] for losses in by_target]
        noise.temperature = temperature * temperature.new_tensor(best).exp().where(misses, 1)

    def allow_for_few(self, num_groups: int | None, num_origins: int) -> None:
        """Widen what was measured on so few groups or origins, as Student's t widens a normal."""
        noise = self.noise
        if self.is_forecast:
            factor = _student(num_origins * _SHARE_OF_AN_ORIGIN) ** 2
            noise.walk, noise.drift = noise.walk * factor, noise.drift * factor
        if num_groups is not None:
            factor = _student(num_groups - 1)
            noise.temperature, noise.doubt = noise.temperature * factor, noise.doubt * factor**2

    def _nll(self) -> Tensor:
        log_probs = self.noise.by_target(self.outputs).log_prob(self.y)
        off = self.noise.temperature.log() + self.noise.log_widening()
        prior = (off / torch.where(off < 0, _NARROWER, _WIDER)) ** 2 * self.per_row
        prior += self.noise.doubt.log() ** 2 * self.per_group
        return self.shares @ softened(math.log(len(log_probs)) - log_probs.logsumexp(0)) + prior / 2

    def _miss(self) -> Tensor:
        """How much further the 90% intervals' coverage is from 90% than chance explains."""
        components, y = self.noise.by_target(self.outputs), self.y.double()
        if isinstance(components, StudentT):
            below = torch.from_numpy(
                stdtr(components.df.numpy(), ((y - components.loc) / components.scale).numpy())
            )
        else:  # A value that has mass takes a random place within it.
            below = components.cdf(y - 1e-12 * (y + 1e-12)).lerp(
                components.cdf(y), self.jitter.double()
            )
        covered = self.shares @ ((below.mean(0) - 0.5).abs() < _PROB / 2).to(self.shares)
        return (
            (covered - _PROB).abs() - _SLACK * (_PROB * (1 - _PROB) * self.per_row) ** 0.5
        ).relu()

    def _tune(self, reach: float, *names: str) -> Tensor:
        """Move each target's factors ``names`` by a log of up to ``reach``, and return the NLLs."""
        starts = torch.stack([getattr(self.noise, name) for name in names])

        def nll(log_factors: Tensor) -> Tensor:
            for name, value in zip(
                names, starts * log_factors.exp().to(starts).view_as(starts), strict=True
            ):
                setattr(self.noise, name, value)
            return self._nll()

        with module_mode(self.noise, training=False):  # In training it has no temperature.
            best = minimise(
                lambda x: nll(x).sum(), [0.0] * starts.numel(), [(-reach, reach)] * starts.numel()
            )
        return nll(best)

    def _choose(self, name: str, options: tuple[float, ...]) -> Tensor:
        """Set the option that is best at its own best temperature, and return the loss."""
        noise, trials = self.noise, []
        for option in options:
            setattr(noise, name, option * self.ones)
            lowest = self._tune(_RETUNING_REACH, "temperature")
            trials.append(torch.stack([lowest, noise.temperature, option * self.ones]))
        tried = torch.stack(trials, 1)  # [3, options, targets]
        lowest, noise.temperature, best = tried[:, tried[0].argmin(0), torch.arange(len(lowest))]
        setattr(noise, name, best)
        return lowest


def _student(freedom: float) -> float:
    level = (1 + _PROB) / 2
    return float(stdtrit(max(freedom, 2), level) / ndtri(level))
